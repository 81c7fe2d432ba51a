"""Where a step's memory went, what would fit, and a summary that is true."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torchdebug
from tests.resume.support import limit as with_room
from torchdebug import TrainingRun
from torchdebug._util.sizes import MIB, format_size


def mlp(depth=8):
    blocks = (nn.Sequential(nn.Linear(96, 96), nn.GELU(), nn.Dropout()) for _ in range(depth))
    model = nn.Sequential(*blocks, nn.Linear(96, 10))
    return model, lambda size, device: model(torch.ones(size, 96, device=device)).square().mean()


def cnn():
    blocks = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(4))
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)
    )
    return model, lambda size, device: model(torch.ones(size, 3, 32, 32, device=device)).square().mean()


def gpt(length=128, **config):
    config = {"n_layer": 2, "n_embd": 64, "n_head": 2, "use_cache": False} | config
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config)).train()

    def loss_of(size, device):
        tokens = torch.zeros(size, length, dtype=torch.long, device=device)
        return model(tokens, labels=tokens).loss

    return model, loss_of


def train(make, sizes, device="cpu", after_step=lambda model, step: None, **options):
    """Return the report, and the error if memory ran out. A limit is in MiB beyond what other tests left."""
    left = with_room(0)
    torch.cuda.empty_cache()
    if "limit" in options:
        options["limit"] = left + int(options["limit"] * MIB)
    model, loss_of = make()
    optimizer = torch.optim.AdamW(model.to(device).parameters())
    run = TrainingRun(**{"checks": False, "reset": "never"} | options)
    try:
        with run:
            for step, size in enumerate(sizes):
                optimizer.zero_grad()
                loss_of(size, device).backward()
                optimizer.step()
                after_step(model, step)
    except torch.OutOfMemoryError as error:
        return run.report, str(torchdebug.explain(error))
    return run.report, None


def advice_in(report):
    return " ".join(each.action for each in report.advice)


def texts_in(figure):
    return [each.get_text() for each in figure.findobj(lambda artist: hasattr(artist, "get_text"))]


def test_the_breakdown_adds_up_to_the_peak_and_knows_each_kind():
    report, _ = train(mlp, [2000] * 3, checkpoint="off")
    weights = sum(each.nbytes for each in mlp()[0].parameters())
    assert sum(report.breakdown.values()) == pytest.approx(report.peak, rel=0.01)
    assert report.breakdown["weights"] == weights
    assert report.breakdown["optimizer state"] == pytest.approx(2 * weights, rel=0.01)
    # A block stores GELU's input, dropout's mask and its own output.
    assert report.breakdown["activations"] == pytest.approx(8 * 3 * 2000 * 96 * 4, rel=0.1)


def test_the_peak_of_a_language_model_is_in_the_loss():
    report, _ = train(lambda: gpt(vocab_size=8000), [2] * 2, checkpoint="off")
    assert "The peak is in the loss: logits and loss" in str(report)
    assert report.breakdown["logits and loss"] == pytest.approx(3 * 2 * 128 * 8000 * 4, rel=0.05)
    assert {"forward", "loss", "backward", "update"} <= set(texts_in(report.figure()))


def test_the_summary_leads_with_the_peak_with_and_without():
    (report, _), (plain, _) = train(mlp, [2000] * 3), train(mlp, [2000] * 3, checkpoint="off")
    assert report.peak < 0.8 * plain.peak and report.plain_peak == pytest.approx(plain.peak, rel=0.1)
    assert f"Peak {format_size(report.peak)}; about {format_size(report.plain_peak)} without" in str(report)
    assert 'checkpoint="fit" would be faster' in str(report)


def test_no_saving_is_claimed_where_the_peak_is_the_same():
    def wide():
        model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(2704, 512))
        return model, lambda size, device: model(torch.ones(size, 1, 28, 28)).sum()

    report, _ = train(wide, [4] * 3)
    assert "about the same without torchdebug" in str(report) and "saved" not in str(report)


def test_evaluation_is_a_phase_of_its_own():
    def evaluate(model, step):
        if step % 3 == 2:
            with torch.no_grad():
                model.eval()(torch.ones(30_000, 96))
            model.train()

    report, _ = train(mlp, [50] * 9, after_step=evaluate)
    assert report.peak > 3 * 30_000 * 96 * 4 and "The peak is in evaluation" in str(report)
    assert max(each.peak or 0 for each in report.history) < report.peak - 30 * MIB
    assert any("evaluation" in each for each in texts_in(report.figure()))


def test_fit_counts_the_step_that_recomputed_most():
    report, _ = train(mlp, [100, 100, 100, 3000, 100, 100], checkpoint="fit", limit=22)
    assert report.spared > 4 * MIB and report.timeline.step == 4 and not report.decisions


@pytest.mark.long
@pytest.mark.parametrize(("make", "size", "limit"), [(mlp, 500, 24), (cnn, 4, 12)])
@pytest.mark.parametrize("checkpoint", ["all", "off"])
def test_the_largest_batch_fits_and_a_third_more_does_not(make, size, limit, checkpoint):
    check_largest_batch(make, size, "cpu", limit=limit, checkpoint=checkpoint)


@pytest.mark.long
@pytest.mark.cuda(memory="4GiB", devices=1)
@pytest.mark.parametrize(("checkpoint", "size"), [("all", 1), ("all", 8), ("off", 4)])
def test_the_largest_batch_allows_for_the_allocators_gaps(checkpoint, size):
    def make():
        with torch.device("cuda"):
            return gpt(256, n_layer=4, n_embd=768, n_head=12)

    check_largest_batch(make, size, "cuda", checkpoint=checkpoint)


def check_largest_batch(make, size, device, **options):
    largest = train(make, [size] * 3, device, **options)[0].largest_batch
    at, error = train(make, [largest] * 3, device, **options)
    assert error is None and not at.decisions
    assert train(make, [largest * 4 // 3 + 1] * 3, device, host_limit=0, **options)[0].decisions


@pytest.mark.parametrize("use_cache", [True, False])
def test_the_cache_is_blamed_only_where_there_is_one(use_cache):
    def make():
        return gpt(16, n_layer=8, vocab_size=100, n_positions=16, use_cache=use_cache)

    roomy, _ = train(make, [40] * 2)
    report, _ = train(make, [40] * 2, limit=1.1 * (roomy.peak - with_room(0)) / MIB)
    assert not roomy.advice and report.advice
    assert ("use_cache=False" in advice_in(report)) == use_cache
    assert [each.nbytes for each in report.advice] == sorted(each.nbytes for each in report.advice)[::-1]


LOOPS = {
    "clean": "opt.zero_grad(); loss = model(x).sum(); loss.backward(); opt.step()",
    "zero_grad": "loss = model(x).sum(); opt.zero_grad(); loss.backward(); opt.step()",
    "keep only the loss": "opt.zero_grad(); out = model(x); out.sum().backward(); opt.step()",
}


@pytest.mark.parametrize("advice", ["zero_grad", "keep only the loss"])
def test_following_the_advice_frees_what_it_says(notebook, advice):
    def run(loop, options=""):
        notebook.run("""
            import torch
            from torch import nn
            out = loss = None
            model = nn.Sequential(*(nn.Sequential(nn.Linear(200, 200), nn.GELU()) for _ in range(8)))
            opt, x = torch.optim.SGD(model.parameters(), 1e-6), torch.ones(1000, 200)
        """)
        notebook.run(f"%%train_step -o report --checkpoint off {options}\nfor _ in range(3):\n    {loop}")
        return notebook["report"]

    faulty = run(LOOPS[advice], f"--limit {int(1.1 * run(LOOPS[advice]).peak)}")
    clean = run(LOOPS["clean"], f"--limit {faulty.limit}")
    (promised,) = (each.nbytes for each in faulty.advice if advice in each.action)
    assert promised == pytest.approx(faulty.peak - clean.peak, rel=0.25) and advice not in advice_in(clean)


def test_a_first_step_that_fails_is_shown_as_far_as_it_got():
    report, error = train(mlp, [4000], limit=12, host_limit=0, checkpoint="off")
    assert report.steps == 0 and {moment.phase for moment in report.timeline.moments} == {"forward"}
    assert report.breakdown["activations"] > 8 * MIB and "forward" in texts_in(report.figure())
    assert f"limit of {format_size(report.limit)}" in error and "In use when memory ran out" in error
    assert "halve the batch" in error


def test_a_failure_in_the_backward_of_the_loss_blames_no_layer():
    def make():
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2000))
        return model, lambda size, _: F.cross_entropy(model(torch.ones(size, 8)), torch.zeros(size).long())

    _, error = train(make, [1000], limit=20, host_limit=0, checkpoint="off")
    assert "in backward, in the loss" in error and "weight (" not in error


@pytest.mark.cuda(memory="2GiB", devices=1)
def test_the_error_speaks_of_the_limit_and_holders_on_the_gpu_alone(notebook):
    notebook.run("""
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.Tanh()).cuda()
        on_host, x = torch.ones(2**25), torch.ones(16384, 4096, device="cuda")
    """)
    text = notebook.attempt("%%train_step --limit 400MiB --host-limit 0\nmodel(x).sum().backward()").text
    assert "limit of 400 MiB" in text
    assert "%memory --release" in notebook.run("%memory --reset").text
    held = notebook.run("%memory --release").text.partition("Still held by")[2]
    assert "x" in held and "on_host" not in held and "model" not in held


def test_html_shows_code_and_a_scripts_summary_names_keywords():
    kept = []
    report, _ = train(mlp, [50] * 16, after_step=lambda *_: kept.append(torch.ones(MIB)))
    assert "<code>" in report._repr_html_() and "`" not in report._repr_html_()
    assert "--" not in str(train(mlp, [2000] * 3)[0])


def test_any_order_of_batches_gives_a_breakdown_of_the_peak():
    generator = random.Random(0)
    for _ in range(4):
        sizes = [generator.choice([20, 300, 1500]) for _ in range(5)]
        report, _ = train(lambda: mlp(3), sizes, checkpoint=generator.choice(["all", "fit", "off"]))
        assert sum(report.breakdown.values()) == pytest.approx(report.peak, rel=0.03), sizes
        assert sizes[report.timeline.step - 1] == max(sizes) and min(report.breakdown.values()) >= 0


def distilled():
    teacher = nn.Sequential(nn.Linear(96, 2000), nn.GELU(), nn.Linear(2000, 10)).requires_grad_(False)
    model = mlp(1)[0]

    def loss_of(size, device):
        with torch.no_grad():
            target = teacher(batch := torch.ones(size, 96))
        return F.mse_loss(model(batch), target)

    return model, loss_of


def contrastive():
    model = mlp(1)[0]

    def loss_of(size, device):
        return F.cross_entropy(
            model(torch.ones(size, 96)) @ model(torch.ones(size, 96)).T, torch.arange(size)
        )

    return model, loss_of


@pytest.mark.parametrize("make", [distilled, contrastive])
def test_the_largest_batch_allows_for_a_teacher_and_for_pairs_of_examples(make):
    check_largest_batch(make, 200, "cpu", limit=24, checkpoint="off")


def test_the_largest_batch_allows_for_an_evaluation_of_the_same_size():
    def evaluate(model, step):
        with torch.no_grad():
            model.eval()(torch.ones(size, 96)).repeat(1, 400)
        model.train()

    size = 300
    size = train(lambda: mlp(1), [size] * 3, after_step=evaluate, limit=24)[0].largest_batch
    assert size > 600 and not train(lambda: mlp(1), [size] * 3, after_step=evaluate, limit=24)[0].decisions


def test_a_batch_whose_dimension_is_unknown_gets_a_multiple():
    def sequence_first():
        model = nn.TransformerEncoderLayer(16, 2, 32)
        return model, lambda size, device: model(torch.ones(35, size, 16)).sum()

    report, _ = train(sequence_first, [20] * 2, limit=8)
    assert report.largest_batch is None and "times this size would fit" in str(report)


def test_a_short_last_batch_is_not_taken_for_the_batch():
    assert train(mlp, [32, 8])[0].batch == 32


def test_gradients_are_known_when_the_batch_is_as_long_as_a_layer_is_wide():
    square, other = (train(mlp, [size] * 2, limit=1024, checkpoint="off")[0] for size in (96, 95))
    assert square.largest_batch == pytest.approx(other.largest_batch, rel=0.1)


def test_running_out_in_evaluation_gets_advice_about_evaluation():
    def evaluate(model, step):
        with torch.no_grad():
            model.eval()(torch.ones(30_000 * step, 96))
        model.train()

    report, error = train(mlp, [50] * 2, after_step=evaluate, limit=24, host_limit=0)
    assert advice_in(report) == "halve the evaluation's batch" and "would fit" not in error


EVALUATES_FIRST = """
    import torch
    from torch import nn
    from tests.resume.support import limit
    room = limit(24)
    def train(rows, first="cpu", then="cpu", is_frozen=False):
        model = nn.Sequential(nn.Linear(96, 96), nn.GELU(), nn.Linear(96, 9)).to(first)
        with torch.no_grad():
            model.eval().requires_grad_(not is_frozen)(torch.ones(rows, 96, device=first))
        optimizer = torch.optim.AdamW(model.to(then).requires_grad_().parameters())
        for _ in range(3):
            model.train()(torch.ones(8, 96, device=then)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
"""


def test_an_evaluation_before_the_first_step_is_one_too(notebook):
    notebook.run(EVALUATES_FIRST)
    assert "The peak is in evaluation" in notebook.run("%%train_step -o report\ntrain(9000)").text
    assert [each.step for each in notebook["report"].evaluations] == [0]
    assert "evaluation" not in notebook.run("%%train_step\ntrain(9000, is_frozen=True)").text
    text = notebook.attempt(f"%%train_step --limit {notebook['room']}\ntrain(40_000)").text
    assert "Before step 1: out of memory in evaluation" in text and "halve the evaluation's batch" in text


@pytest.mark.cuda(memory="1GiB", devices=2)
@pytest.mark.parametrize(("first", "steps"), [("cpu", []), ("cuda:1", []), ("cuda:0", [0])])
def test_an_early_evaluation_does_not_decide_the_device(notebook, first, steps):
    notebook.run(EVALUATES_FIRST)
    notebook.run(f"%%train_step -o report\ntrain(9000, {first!r}, 'cuda:0')")
    report = notebook["report"]
    assert report.device == "cuda:0" and [each.step for each in report.evaluations] == steps


@pytest.mark.cuda(memory="1GiB", devices=1)
def test_the_first_step_does_not_settle_in_an_early_evaluations_blocks():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 8192)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    with TrainingRun(model) as run:
        with torch.no_grad():
            model.eval()(torch.ones(20_000, 1024, device="cuda"))
        model.train()(torch.ones(8, 1024, device="cuda")).sum().backward()
        optimizer.step()
    assert run.report.evaluations[0].peak > 625 * MIB and run.report.history[0].reserved < 400 * MIB


@pytest.mark.cuda(memory="1GiB", devices=1)
def test_running_out_before_the_run_knows_its_card_gives_that_cards_figures(notebook):
    text = notebook.attempt("%%train_step\nimport torch\ntorch.ones(2**29, device='cuda')").text
    assert "of 1.00 GiB in use" in text


def test_a_batch_that_just_fitted_is_not_said_to_be_too_large():
    roomy, _ = train(mlp, [2000] * 3, checkpoint="off")
    report, _ = train(mlp, [2000] * 3, checkpoint="off", limit=1.01 * (roomy.peak - with_room(0)) / MIB)
    assert not report.decisions and "(now 2,000) would leave room to spare" in str(report)


@pytest.mark.cuda(memory="1GiB", devices=1)
def test_no_larger_batch_is_promised_after_an_evaluation_had_to_move_tensors():
    def evaluate(model, step):
        with torch.no_grad():
            held = [model.eval()(torch.ones(300, 96, device="cuda")) for _ in range(2)]
            held += [torch.ones(300, 2**18, device="cuda") for _ in range(4)]
        model.train()

    report, error = train(lambda: mlp(1), [300] * 2, "cuda", after_step=evaluate)
    assert error is None and report.moved and report.largest_batch is None


def test_fit_gives_a_lower_bound_on_the_batch():
    tight, roomy = (train(mlp, [size] * 3, checkpoint="fit", limit=22)[0] for size in (3000, 200))
    assert tight.largest_batch >= 3000 and "batch of about" not in str(tight)
    assert f"at least {roomy.largest_batch:,} (now 200) would fit" in str(roomy)


@pytest.mark.cuda(memory="4GiB", devices=1)
def test_the_estimates_hold_under_autocast():
    def make():
        model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 50_000))

        def loss_of(size, device):
            with torch.autocast(device, torch.bfloat16):
                logits = model(torch.ones(size, 256, 64, device=device)).flatten(0, 1)
                return F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long, device=device))

        return model, loss_of

    ours, plain = (train(make, [16] * 3, "cuda", checkpoint=mode)[0] for mode in ("all", "off"))
    assert ours.plain_peak == pytest.approx(plain.peak, rel=0.2)
    assert train(make, [2] * 3, "cuda")[0].largest_batch > ours.largest_batch / 2


@pytest.mark.parametrize(("call", "is_told"), [("layer(x)", False), ("model.forward(x)", True)])
def test_the_report_says_why_nothing_was_checkpointed_unless_the_model_is_one_layer(notebook, call, is_told):
    notebook.run("""
        import torch
        from torch import nn
        layer, model, x = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(2, 4)
    """)
    assert ("call model(x)" in notebook.run(f"%%train_step\n{call}.sum().backward()").text) == is_told

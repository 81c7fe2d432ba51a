"""Runs that once drew a false figure, or wrong advice about memory."""

import tempfile

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torchdebug
from tests.training.test_profile import advice_in, gpt, mlp, train
from torchdebug import TrainingRun
from torchdebug._util.sizes import MIB
from torchdebug.training.state import clock

LINEAR = """
    import torch
    from torch import nn
    model = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
"""

CHECKPOINT = """
    import copy, torch
    from torch import nn
    with torch.device("cuda"):
        model = nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(12)])
        x = torch.empty(1024, 2048)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    saved = {"weights": copy.deepcopy(model.state_dict()), "average": copy.deepcopy(model.state_dict())}
"""


@pytest.mark.cuda(memory="1GiB", devices=1)
def test_a_checkpoint_left_on_the_card_is_named_in_every_report(notebook):
    loop = "for _ in range(2):\n    model(x).sum().backward(); optimizer.step(); optimizer.zero_grad()"
    for magic in ("", "%%train_step --host-limit 0\n", "%%train_step -o report\n"):
        notebook.run("model = optimizer = saved = None")
        notebook.run(CHECKPOINT)
        text = notebook.attempt(magic + loop).text
        assert "`saved` (384 MiB)" in text and text.count("`del saved`") == 1 and "fragmented" not in text
    assert "`del saved`" in notebook["report"].advice[0].action


@pytest.mark.cuda(memory="1GiB", devices=1)
def test_a_list_of_outputs_with_their_graphs_is_not_called_fragmentation(notebook):
    text = notebook.attempt("""
        import torch
        from torch import nn
        model = nn.Sequential(*[nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()) for _ in range(8)]).cuda()
        predictions = []
        for _ in range(100):
            predictions.append(model(torch.zeros(2048, 1024, device="cuda")))
    """).text
    assert "fill `predictions` under `torch.no_grad()`" in text and "fragmented" not in text


@pytest.mark.cuda(memory="1GiB", devices=1)
def test_a_step_that_fails_in_backward_is_not_said_to_keep_its_outputs():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()).cuda()
    with pytest.raises(torch.OutOfMemoryError), TrainingRun(checks=False) as run:
        model(torch.zeros(100_000, 1024, device="cuda")).square().mean().backward()
    assert "halve the batch" in advice_in(run.report) and "only the loss" not in advice_in(run.report)


@pytest.mark.cuda(memory="1GiB", devices=1)
def test_the_run_itself_is_not_named_as_a_holder():
    model = nn.TransformerEncoderLayer(256, 4, 256, device="cuda")
    model.linear2.register_forward_pre_hook(lambda *_: torch.empty(2**40, device="cuda"))
    with pytest.raises(torch.OutOfMemoryError) as failure, TrainingRun(retries=0) as run:
        run.step(lambda: model(torch.zeros(64, 256, 256, device="cuda")).sum().backward())
    assert "run._" not in f"{torchdebug.explain(failure.value)} {run.report}"


def trainer_with(rows, vocabulary, **arguments):
    data = [{"input_ids": ids, "labels": ids} for ids in torch.zeros(rows, 128, dtype=torch.long)]
    config = transformers.GPT2Config(vocab_size=vocabulary, n_embd=8, n_layer=1, n_head=2)
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(), eval_strategy="steps", **quiet, **arguments
    )
    model = transformers.GPT2LMHeadModel(config)
    return transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, compute_metrics=lambda _: {}
    )


@pytest.mark.cuda(memory="1GiB", devices=1)
def test_the_logits_that_trainer_keeps_are_not_called_activations():
    trainer = trainer_with(96, 30_000, max_steps=1, eval_steps=1, per_device_eval_batch_size=1)
    with pytest.raises(torch.OutOfMemoryError) as failure, TrainingRun(checks=False) as run:
        trainer.train()
    text = str(torchdebug.explain(failure.value))
    assert "preprocess_logits_for_metrics" in text and "halve" not in text
    assert run.report.breakdown["activations"] < 64 * MIB


def test_a_batch_of_one_is_not_to_be_halved():
    def make():
        model, _ = mlp()
        return model, lambda size, _: model(torch.ones(1, size, 96)).sum()

    report, _ = train(make, [4000], limit=12, host_limit=0, checkpoint="off")
    assert "as its batch is 1" in advice_in(report) and "halve the batch" not in advice_in(report)


def test_a_hook_that_is_added_at_every_step_is_to_be_removed(notebook):
    notebook.run(LINEAR)
    notebook.run("""
        def add_hook():
            caught = []
            model[1].register_forward_hook(lambda module, inputs, output: caught.append(output))
    """)
    text = notebook.run("%%train_step --log\nfor x in torch.ones(12, 128, 16):\n    add_hook(); step(x)").text
    assert "`model.1` gains a hook at every step" in text and ".remove()" in text and ".item()" not in text


@pytest.mark.parametrize("sizes", [(60, 40, 70, 45, 50, 65, 900), (10, 20, 30, 900)])
def test_a_long_batch_after_rising_ones_is_no_leak(notebook, sizes):
    notebook.run(LINEAR + "\n    from tests.resume.support import limit")
    cell = f"""
for size in {sizes}:
    batch = torch.ones(8, size, 16)
    loss = model(batch).square().mean()
    loss.backward(); optimizer.step(); optimizer.zero_grad()"""
    notebook.attempt(f"%%train_step -o report --limit {notebook['limit'](16)}B --host-limit 0{cell}")
    report = notebook["report"]
    assert report.ending == "failed" and report.leak is None and "halve the batch" in advice_in(report)


@pytest.mark.parametrize(
    ("batches", "waiting"), [("data", 0), ("slowly(data)", 14), ("DataLoader(Slow(), batch_size=None)", 14)]
)
def test_only_fetching_is_waiting_for_data(notebook, monkeypatch, batches, waiting):
    class Time:
        now = 0
        perf_counter = staticmethod(lambda: Time.now)

    monkeypatch.setattr(clock, "time", Time)
    notebook.run(LINEAR)
    notebook.shell.user_ns.update(Time=Time, DataLoader=DataLoader)
    notebook.run("""
        data = list(torch.ones(4, 2, 16))
        def slowly(batches):
            for batch in batches:
                Time.now += 1
                yield batch
        class Slow(torch.utils.data.IterableDataset):
            __iter__ = lambda self: slowly(data)
    """)
    cell = f"""
for epoch in range(4):
    for x in {batches}:
        Time.now += 0.125
        step(x)
    Time.now += 0.5  # Saving a checkpoint."""
    text = notebook.run(f"%%train_step -o report --reset never{cell}").text
    # A generator's first item of each epoch comes before the loop's body, where it is not seen.
    assert dict(notebook["report"].times).get("waiting for data", 0) == pytest.approx(waiting, rel=0.25)
    assert ("num_workers" in text) == (waiting > 0)


@pytest.mark.parametrize("evaluated", ["loader", "DataLoader(data, 2)", "DataLoader(data[:4], 2)"])
@pytest.mark.parametrize("every", [1, 3])
def test_an_evaluation_in_the_middle_of_an_epoch_adds_none(notebook, evaluated, every):
    notebook.run(LINEAR)
    notebook.run(f"""
        from torch.utils.data import DataLoader
        data = list(torch.ones(8, 16))
        loader = DataLoader(data, 2)
        def fit():
            for _ in range(2):
                for number, x in enumerate(loader, 1):
                    step(x)
                    if number % {every} == 0:
                        with torch.no_grad():
                            [model(x) for x in {evaluated}]
    """)
    notebook.run("%%train_step -o report --reset never\nfit()")
    assert notebook["report"].epochs == 2


def test_trainers_evaluations_add_no_epoch():
    trainer = trainer_with(
        8, 50, num_train_epochs=2, eval_steps=1, per_device_train_batch_size=2, use_cpu=True
    )
    with TrainingRun(checks=False, reset="never", checkpoint="off") as run:
        trainer.train()
    assert (run.report.steps, run.report.epochs) == (8, 2)


def language_model():
    model = nn.Sequential(nn.Embedding(4096, 8), nn.Linear(8, 4096))
    model.gradient_checkpointing = True  # As transformers sets it.

    def loss_of(size, device):
        ids = torch.zeros(size, dtype=torch.long)
        return F.cross_entropy(model(ids).bfloat16().float(), ids)

    return model, loss_of


def test_a_chunked_loss_gives_the_plain_peak_and_is_not_called_little():
    ours, _ = train(language_model, [1024] * 2)
    plain, _ = train(language_model, [1024] * 2, checkpoint="off")
    assert ours.plain_peak == pytest.approx(plain.peak, abs=2 * MIB) and "leaves little" not in str(ours)
    assert "leaves little" in str(train(language_model, [4] * 2)[0])


def test_snapshots_are_no_part_of_the_peak(notebook):
    notebook.run(LINEAR + "\n    model[2] = nn.Linear(256, 4096)")
    loop = "for _ in 'ab':\n for x in torch.ones(3, 2, 16):\n  model(x).sum().backward(); optimizer.step()"
    notebook.run(f"%%train_step -o plain\n{loop}")
    notebook.run(f"%%train_step -o report --snapshot epoch\n{loop}")
    assert notebook["report"].plain_peak == pytest.approx(notebook["plain"].plain_peak, abs=MIB)


@pytest.mark.cuda(memory="4GiB", devices=1)
def test_the_largest_batch_is_the_same_from_a_batch_too_small_for_chunks():
    def make():
        with torch.device("cuda"):
            model, loss_of = gpt(256)
        return model, torch.autocast("cuda", torch.float16)(loss_of)

    small, large = (train(make, [size] * 2, "cuda")[0].largest_batch for size in (2, 24))
    assert small == pytest.approx(large, rel=0.15)


class ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden)
        return sum((hidden @ part.T).logsumexp(1) for part in weight.chunk(4))

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0], None


def test_a_models_own_chunked_head_is_not_qlora_and_leaves_the_batch_uncertain():
    def make():
        model, _ = mlp(1)
        head = torch.ones(8192, 10)
        forward = model.forward
        model.forward = lambda x: ChunkedHead.apply(forward(x), head)
        return model, lambda size, _: model(torch.ones(size, 96)).sum()

    text = str(train(make, [256] * 2, limit=24)[0])
    assert "QLoRA" not in text and "A batch of at least" in text


def test_reentrant_checkpoints_are_not_qlora():
    def make():
        model, _ = mlp(4)
        for block in model[:4]:
            block.append(nn.Linear(96, 96))
            block.forward = lambda x, inner=block.forward: checkpoint(inner, x, use_reentrant=True)
        return model, lambda size, _: model(torch.ones(size, 96, requires_grad=True)).sum()

    assert "QLoRA" not in str(train(make, [4])[0])


@pytest.mark.parametrize("host_limit", [0, None])
def test_a_decision_names_a_layer_whose_path_two_models_share(notebook, host_limit):
    notebook.run("""
        import torch
        from torch import nn
        from tests.resume.support import limit
        encoder = nn.Sequential(nn.Linear(8, 512), nn.Tanh())
        decoder = nn.Sequential(nn.Linear(512, 8), nn.Linear(8, 1024))
        idle = torch.ones(2**20)
    """)
    options = f"--limit {notebook['limit'](5)}B --checkpoint off"
    if host_limit == 0:
        options += " --host-limit 0"
    notebook.attempt(
        f"%%train_step -o report {options}\ndecoder(encoder(torch.ones(1000, 8))).sum().backward()"
    )
    assert "in forward, in decoder.1 (" in str(notebook["report"].decisions[0])

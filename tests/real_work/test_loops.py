"""Hand-written loops as people write them."""

import pytest
import torch

from tests.real_work.twice import has_note, outcome, twice
from tests.support import needs_torchscript

SETUP = """
def block():
    inner = nn.BatchNorm1d(128), nn.GELU(), nn.Dropout(0.1)
    return nn.Sequential(nn.Linear(32, 128), *inner, nn.Linear(128, 32))
model = nn.Sequential(block(), block(), block(), block(), nn.Linear(32, 4))
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
data = [(torch.randn(512, 32), torch.randint(4, (512,))) for _ in range(3)]
"""
LOOP = """\
for x, y in data:
    opt.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    opt.step()
    log.append(loss.item())
"""
UNTOUCHED = "Compiled or scripted modules run untouched"


def assert_uneventful(report, steps=3):
    assert (report.ending, report.steps) == ("finished", steps)
    notes = [note for note in report.notes if "off until the inputs grow" not in note]
    assert (report.decisions, report.leak, notes) == ((), None, [])
    assert report.spared > report.activations[0].nbytes / 4


def test_bf16_autocast(notebook):
    cell = """
    for x, y in data:
        opt.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(x)
            loss = F.cross_entropy(logits, y)
        loss.backward()
        opt.step()
    logits.dtype
    """
    assert_uneventful(twice(notebook, SETUP, cell))


def test_a_grad_scaler_that_skips_its_first_steps(notebook):
    setup = SETUP + "scaler = torch.amp.GradScaler('cpu', init_scale=2.0**40, backoff_factor=2.0**-15)"
    cell = """
    for x, y in data:
        opt.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(opt)
        log.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite().item())
        scaler.step(opt)
        scaler.update()
    """
    assert_uneventful(twice(notebook, setup, cell, holders=("model", "opt", "scaler")))
    assert (notebook["log"][0], notebook["log"][-1]) == (False, True)


def test_a_gan_with_two_optimizers_and_a_gradient_penalty(notebook):
    setup = """
    from torch.nn.utils.parametrizations import spectral_norm
    def up(a, b):
        return nn.ConvTranspose2d(a, b, 4, 2, 1), nn.BatchNorm2d(b), nn.ReLU(inplace=True)
    def down(a, b):
        return spectral_norm(nn.Conv2d(a, b, 4, 2, 1)), nn.LeakyReLU(0.2, inplace=True), nn.Dropout2d(0.1)
    G = nn.Sequential(*up(8, 16), *up(16, 16), *up(16, 16), nn.Conv2d(16, 3, 3, padding=1), nn.Tanh())
    D = nn.Sequential(*down(3, 16), *down(16, 16), nn.Flatten(), nn.Linear(16 * 8 * 8, 1))
    opt_G, opt_D = (torch.optim.Adam(net.parameters(), 1e-3, betas=(0.0, 0.9)) for net in (G, D))
    images = torch.rand(3, 8, 3, 32, 32)
    """
    cell = """
    for real in images:
        fake = G(torch.randn(8, 8, 4, 4))
        mixed = torch.lerp(real, fake.detach(), torch.rand(8, 1, 1, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(D(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        opt_D.zero_grad()
        (D(fake.detach()).mean() - D(real).mean() + 10 * penalty).backward()
        opt_D.step()
        opt_G.zero_grad()
        (-D(fake).mean()).backward()
        opt_G.step()
        log.append(penalty.item())
    """
    report = twice(notebook, setup, cell, holders=("G", "D", "opt_G", "opt_D"))
    assert_uneventful(report)


def test_an_lstm_with_carried_state(notebook):
    setup = """
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 50)
            self.lstm = nn.LSTM(32, 32, num_layers=2, dropout=0.2)
        def forward(self, tokens, state):
            output, state = self.lstm(self.embed(tokens), state)
            return self.head(F.dropout(output, 0.2)), state
    model = Reader()
    opt = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
    text, state = torch.randint(50, (129, 32)), None
    """
    cell = """
    for start in range(0, 128, 32):
        opt.zero_grad()
        logits, state = model(text[start : start + 32], state)
        F.cross_entropy(logits.flatten(0, 1), text[start + 1 : start + 33].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        opt.step()
        state = tuple(each.detach() for each in state)
    state
    """
    report = twice(notebook, setup, cell)
    assert_uneventful(report, steps=4)


def test_l_bfgs_counts_a_step_for_all_its_evaluations(notebook):
    setup = SETUP + "opt = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn='strong_wolfe')"
    cell = """
    for x, y in data[:2]:
        def closure():
            opt.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            log.append(loss.item())
            return loss
        opt.step(closure)
    """
    assert_uneventful(twice(notebook, setup, cell), steps=2)
    assert len(notebook["log"]) > 4


def test_tqdm_and_data_loader_workers(notebook):
    setup = """
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm
dataset = TensorDataset(*map(torch.cat, zip(*data)))
loader = DataLoader(dataset, batch_size=768, shuffle=True, num_workers=2)
"""
    cell = """
    for epoch in range(2):
        for x, y in (bar := tqdm(loader, desc=f"epoch {epoch}")):
            opt.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            opt.step()
            bar.set_postfix(loss=loss.item())
        log.append((bar.n, bar.postfix))
    """
    report = twice(notebook, SETUP + setup, cell)
    assert_uneventful(report, steps=4)
    assert report.epochs == 2


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_an_evaluation_loop_in_the_same_cell_is_neither_steps_nor_epochs(notebook, mode):
    cell = f"""
    for epoch in range(2):
        model.train()
        for x, y in data[:2]:
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            opt.step()
        model.eval()
        with torch.{mode}():
            for x, y in data:
                log.append((model(x).argmax(1) == y).float().mean())
    """
    report = twice(notebook, SETUP, cell)
    assert_uneventful(report, steps=4)
    assert report.epochs == 2


@pytest.mark.parametrize(
    "magics", ["%%time\n%%train_step -o report", "%%train_step -o report\n%%time"], ids=["above", "below"]
)
def test_time_stacked_with_the_magic(notebook, magics):
    cell = LOOP + "loss.item()"
    assert outcome(notebook, SETUP, f"{magics}\n{cell}") == outcome(notebook, SETUP, cell)
    assert_uneventful(notebook["report"])
    assert "Wall time" in notebook.run(f"{magics}\n{cell}").text


PROFILER = "torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)"


def assert_profiled(profile):
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["Optimizer.step#AdamW.step"] == 3
    assert counts["AddmmBackward0"] == 3 * 9


@pytest.mark.parametrize("options", ["", "--limit 1GB"])
def test_the_users_profiler_inside_the_cell(notebook, options):
    cell = f"with {PROFILER} as profile:\n" + "".join(f"    {line}\n" for line in LOOP.splitlines())
    report = twice(notebook, SETUP, cell, options)
    assert report.steps == 3 and report.spared
    assert_profiled(notebook["profile"])


@pytest.mark.parametrize("options", ["", "--limit 1GB"])
def test_the_users_profiler_around_the_cell(notebook, options):
    expected = outcome(notebook, SETUP, LOOP)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert outcome(notebook, SETUP, f"%%train_step -o report {options}\n{LOOP}") == expected
    assert notebook["report"].steps == 3 and notebook["report"].spared
    assert_profiled(profile)


COUNTING_BACKEND = """
torch.compiler.reset()
graphs, calls = [], []
def backend(graph, inputs):
    graphs.append(graph)
    return lambda *args: calls.append(1) or graph(*args)
"""


@pytest.mark.parametrize(
    "compiling",
    [
        "model = torch.compile(model, backend=backend)",
        "model[1] = torch.compile(model[1], backend=backend)",
        "model[1] = Wrapped(model[1]); model[1].compile(backend=backend)",
    ],
    ids=["model", "child", "child in place"],
)
def test_compiled_code_runs_compiled_in_the_cell_and_after_it(notebook, compiling):
    wrapped = "class Wrapped(nn.Sequential):\n    def forward(self, x):\n        return self[0](x)\n"
    cell = LOOP + "len(graphs), len(calls)"
    report = twice(notebook, SETUP + COUNTING_BACKEND + wrapped + compiling, cell)
    assert report.steps == 3 and has_note(report, UNTOUCHED)
    assert bool(report.spared) == compiling.startswith("model[1]")
    assert notebook.run("model(x)\nlen(graphs), len(calls)").value == (1, 4)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.download)])
def test_a_model_compiled_without_graph_breaks(notebook, backend):
    setup = (
        SETUP + f"torch.compiler.reset()\nmodel = torch.compile(model, backend={backend!r}, fullgraph=True)"
    )
    report = twice(notebook, setup, LOOP)
    assert (report.steps, report.spared) == (3, 0)
    assert len(report.notes) == 1 and has_note(report, UNTOUCHED)
    notebook.run("with torch.compiler.set_stance('fail_on_recompile'):\n    loss = model(x).sum()")
    assert ("CompiledFunction" in notebook.run("model(x).grad_fn.name()").value) == (backend == "inductor")


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model(notebook):
    report = twice(notebook, SETUP + "model = torch.jit.script(model)", LOOP)
    assert (report.steps, report.spared) == (3, 0)
    assert len(report.notes) == 1 and has_note(report, UNTOUCHED)

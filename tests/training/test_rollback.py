"""What a step may do before it runs out of memory: each is undone, or refused by name."""

import pytest

from tests.training.faults import SETUP, state_of
from torchdebug._util.sizes import MIB

RETRYING = "%%train_step --retries 3 --reset never --checkpoint off --no-checks"

# What to set up, and what each step does before and after its forward and backward.
UNDONE = {
    "line magic": ("", "%time seen += 1; log.append(seen)", ""),
    "match": ("last = 0", "log.append(last)\n    match x.sum().item():\n        case last: pass", ""),
    "grad mode": (
        "",
        "out = critic(x[:, :3])\n    torch.set_grad_enabled(False)\n    model(x)\n"
        "    torch.set_grad_enabled(True)\n    out.sum().backward()",
        "critic_opt.step()",
    ),
    "freezing": ("", "model[0].requires_grad_(not model[0].weight.requires_grad)", ""),
    "tensor hook": ("", "hook = model[0].weight.register_hook(torch.neg)", "hook.remove()"),
    "long list": ("losses = [0.5] * 50_000", "losses.append(1); losses[9] += 1", "log.append(sum(losses))"),
    "nested": ("by = {key: [] for key in range(300)}", "by[7].append(1)", "log.append(len(by[7]))"),
    "Namespace": ("import argparse; args = argparse.Namespace(n=0)", "args.n += 1", "log.append(args.n)"),
    "dataclass with slots": (
        "import dataclasses, pathlib\n@dataclasses.dataclass(slots=True)\n"
        "class Config: n: int = 0; out: pathlib.Path = pathlib.Path()\nconfig = Config()",
        "config.n += 1",
        "log.append(config.n)",
    ),
    "dataclass with a callable": (
        "import dataclasses, collections.abc\n@dataclasses.dataclass\n"
        "class Config: n: int; act: collections.abc.Callable[[int], int]\nconfig = Config(0, abs)",
        "config.n += 1",
        "log.append(config.act(config.n))",
    ),
    "closure": (
        "def counter(n=0):\n    def tick():\n        nonlocal n; n += 1; return n\n    return tick\n"
        "tick = counter()",
        "log.append(tick())",
        "",
    ),
    "length of a loader": (
        "loader = torch.utils.data.DataLoader(np.ones((9, 2)))",
        "print(len(loader), len(loader.dataset))",
        "",
    ),
    "library's object": ("box = Box(store={'x': 0})", "box.add_noise()", "log.append(box.store['x'])"),
    "a module's setting": ("model[0].seen = [0]", "model[0].seen[0] += 1", "seen += model[0].seen[0]"),
    "library's tensor": ("engine = torch.quasirandom.SobolEngine(8)", "x = x + engine.draw(6)", ""),
    "progress bar": (
        "import tqdm; bar = tqdm.tqdm(delay=99)",
        "bar.update(); bar.set_postfix(a=1)",
        "log.append(bar.n)",
    ),
    "special method": (
        "class Timer:\n    def __enter__(self): log.append(1)\n    def __exit__(self, *_): pass",
        "with Timer(): pass",
        "",
    ),
    "property": ("class A: tick = property(lambda self: log.append(1))", "A().tick", ""),
    "keyword default": ("def tick(*, to=[]): to.append(1); return len(to)", "log.append(tick())", ""),
    "class attribute": ("class A: last = None", "log.append(A.last); A.last = len(log)", ""),
    "enum": ("import enum; Mode = enum.IntEnum('Mode', 'A B', module='__main__')", "log.append(+Mode.A)", ""),
    "hidden state": (
        "h = torch.zeros(600, 3)",
        "h.detach_(); h = h + critic(h)",
        "log.append(h.sum().item())",
    ),
    "assigned gradient": (
        "w = critic[0].bias",
        "critic[2].bias.backward()\n    w.grad = w.detach() + (0 if w.grad is None else w.grad)",
        "critic_opt.step(); critic_opt.zero_grad()",
    ),
    "gradients read after backward": (
        "def norm(): return sum(p.grad.norm().item() for p in model.parameters())",
        "torch.autograd.grad(critic(x[:, :3]).sum(), critic[0].bias)",
        "log.append(norm())",
    ),
    "optimizer state": ("", "for each in opt.state.values(): each['exp_avg'] = each['exp_avg'] / 2", ""),
    "inference tensor": (
        "with torch.inference_mode(): count = torch.zeros(())",
        "with torch.inference_mode(): count += 1",
        "log.append(count.item())",
    ),
    "module imported in a function": (
        "import sys, types; sys.modules['mine'] = types.ModuleType('mine'); sys.modules['mine'].n = 0\n"
        "def tick():\n    import mine; mine.n += 1; return mine.n",
        "log.append(tick())",
        "",
    ),
    "signature, as in torchmetrics": ("import inspect; meter.of = inspect.signature(train)", "meter.of", ""),
}

REFUSED = {
    "reach it, and cannot restore its generator": ("it = (each for each in data * 2)", "x, y = next(it)"),
    "reach counts, and cannot restore its ndarray": (
        "counts = np.zeros(3)\ndef count(into, y): np.add.at(into, y, 1)",
        "count(counts, y.numpy())",
    ),
    "reach meter.tree,": ("meter.tree = np.ones(9)", "meter.update(1)"),
    "reach box.state,": ("box = Box(state=np.zeros(3))", "box.advance()"),
    "reach text,": ("import io; text = io.StringIO()", "text.write('a')"),
    "reach cached,": ("import functools; cached = functools.cache(log.append)", "cached(1)"),
    "uses globals()": ("", "globals()['seen'] += 1"),
    "drawn a batch from loader": ("loader = torch.utils.data.DataLoader(data, None)", "next(iter(loader))"),
    "big was overwritten": ("big = torch.zeros(10_000)\ndef bump(t): t.add_(1)", "bump(big)"),
    "big shares its memory with NumPy": ("big = torch.zeros(10_000)", "big.numpy()[0] += 1"),
    "noisy[9] was overwritten": ("noisy = [torch.ones(2) for _ in range(300)]", "noisy[9] += 1"),
    "total was joined to the step's graph": ("total = torch.zeros(())", "total += critic(x[:, :3]).sum()"),
    "in place; --snapshot step": ("critic.requires_grad_(False)", "critic[0].weight.mul_(0.9)"),
    "changed gradients without": ("w = critic[0].bias; w.grad = torch.ones(8)", "w.grad = w.grad + 1"),
    "without backward; --snapshot": ("w = critic[0].bias; w.grad = torch.ones(8)", "w.grad.data.add_(1)"),
    "reads the gradients of an earlier step": (
        "def norm(): return sum(p.grad.norm() for p in model.parameters() if p.grad is not None)",
        "log.append(norm())",
    ),
    "opt.state was overwritten": ("", "for each in opt.state.values(): each['exp_avg'].mul_(0.5)"),
    "big was made under inference_mode": ("with torch.inference_mode(): big = torch.zeros(10_000)", "big[0]"),
    "drawn from the progress bar bar": (
        "import tqdm; bar = tqdm.tqdm(iter(data), delay=99)",
        "x, y = next(iter(bar))",
    ),
    "lazy.weight was": (
        "lazy = nn.LazyLinear(2)",
        "if len(log) == 2: lazy(x)\n    log.append(1)",
    ),
}

LIBRARY = """
class Box:
    def __init__(self, **attributes): vars(self).update(attributes)
    def add_noise(self): self.store["x"] = self.store["x"] + 1
    def advance(self): self.state += 1
"""


@pytest.fixture(autouse=True)
def library(notebook, tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "a_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    notebook.run("from a_library import Box")


def loop(before, after=""):
    return f"""for x, y in data:
    {before}
    opt.zero_grad()
    F.cross_entropy(model(x), y).backward()
    {after}
    opt.step()
"""


def run(notebook, setup, cell, failing_call):
    notebook.run(f"{SETUP}fault = failing_at({failing_call})\nmodel[2].register_forward_hook(fault)\n{setup}")
    return notebook.attempt(cell)


@pytest.mark.parametrize("name", UNDONE)
def test_undone(notebook, name):
    setup, *parts = UNDONE[name]
    assert run(notebook, setup, loop(*parts), None).error is None
    expected = state_of(notebook)
    assert "succeeded" in run(notebook, setup, f"{RETRYING}\n{loop(*parts)}", 3).text
    assert state_of(notebook) == expected


@pytest.mark.parametrize("reason", REFUSED)
def test_refused(notebook, reason):
    setup, before = REFUSED[reason]
    cell = run(notebook, setup, f"{RETRYING}\n{loop(before)}", 3)
    assert "out of memory" in str(cell.error) and reason in cell.text


def test_a_snapshot_restores_an_average_of_the_weights(notebook):
    setup = "wide = nn.Linear(64, 64); average = torch.zeros(64, 64)"
    cell = f"%%train_step --snapshot step\n{loop('average += wide.weight.detach().sign().abs()')}"
    assert "succeeded" in run(notebook, setup, cell, 3).text
    assert notebook["average"].unique().tolist() == [4]


SWAPPING = """
w = model[0].weight
average = torch.zeros_like(w)
def evaluate(x):
    own = w.data
    w.data = average
    model(x)
    w.data = own
"""


@pytest.mark.parametrize(
    ("setup", "before", "after"),
    [
        (SWAPPING, "evaluate(x)", "log.append(average.sum().item())"),
        ("", "x.requires_grad_(); critic(x[:, :3]).sum().backward()", "log.append(x.grad.norm().item())"),
    ],
    ids=["weights swapped for their average", "gradient of the batch"],
)
def test_undone_from_a_snapshot(notebook, setup, before, after):
    run(notebook, setup, loop(before, after), None)
    expected = state_of(notebook)
    assert "succeeded" in run(notebook, setup, f"%%train_step --snapshot step\n{loop(before, after)}", 3).text
    assert state_of(notebook) == expected


def test_the_first_import_of_ones_own_module_is_refused(notebook, tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("calls = []")
    monkeypatch.syspath_prepend(tmp_path)
    cell = run(notebook, "", f"{RETRYING}\n{loop('from imported_late import calls; calls.append(1)')}", 1)
    assert cell.error is not None and "was the first to import imported_late" in cell.text


def test_a_tokenizers_settings_are_undone(notebook):
    setup = (
        "import tokenizers, transformers\n"
        "words = tokenizers.Tokenizer(tokenizers.models.WordLevel({'a': 0, 'b': 1}, 'a'))\n"
        "tok = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token='a')"
    )
    before = "log.append(tok(['b', ''], padding=True).input_ids[1] + [tok.padding_side])"
    before += "; tok.padding_side = 'left'; tok.pad_token = 'b'"
    after = "tok.padding_side = 'right'; tok.pad_token = 'a'"
    cell = f"{RETRYING}\n{loop(before, after)}"
    assert "succeeded" in run(notebook, setup, cell, 3).text
    assert notebook["log"] == [[0, "right"]] * 4


def test_compare_does_not_change_an_array_twice(notebook):
    cell = run(notebook, "counts = np.zeros(1)", f"%%train_step --compare\n{loop('counts += 1')}", None)
    assert "--compare could not take the first step back: the step can reach counts" in cell.text
    assert notebook["counts"] == 4


def test_compare_takes_back_a_function_that_draws_from_a_loader(notebook):
    setup = "loader = torch.utils.data.DataLoader(data, None, True, generator=torch.Generator())"
    run(notebook, setup, "train(loader)", None)
    expected = state_of(notebook)
    assert "in each mode" in run(notebook, setup, "%%train_step --compare\ntrain(loader)", None).text
    assert state_of(notebook) == expected


BUILDS_ITS_MODEL = """
def main():
    net = nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 1024), nn.Dropout(), nn.Linear(1024, 3))
    net[2].register_forward_hook(fault)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for x, y in data:
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
    return net[3].weight.tolist()
"""


@pytest.mark.parametrize(("option", "failing_call"), [("", 1), ("--snapshot epoch", 1), ("--compare", None)])
def test_a_model_that_an_abandoned_attempt_built_is_freed(notebook, option, failing_call):
    expected = run(notebook, BUILDS_ITS_MODEL, "%%train_step -o report\nmain()", None).value
    undisturbed = notebook["report"].peak
    cell = run(
        notebook, BUILDS_ITS_MODEL, f"%%train_step --retries 3 -o report {option}\nmain()", failing_call
    )
    report = notebook["report"]
    assert cell.value == expected and (report.decisions or report.comparison)
    assert max([report.peak, *(trial.peak for trial in report.comparison)]) < undisturbed + 2 * MIB


def test_an_epoch_with_persistent_workers_is_refused(notebook):
    setup = "loader = torch.utils.data.DataLoader(data, None, num_workers=1, persistent_workers=True)"
    cell = run(notebook, setup, "%%train_step --snapshot epoch\nfor _ in 'ab': train(loader)", 8)
    assert cell.error is not None and "no   the state can be restored (the step can reach loader" in cell.text


@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook"])
def test_what_a_tensors_hook_logs_is_undone(notebook, kind):
    setup = f"model[3].bias.{kind}(lambda _: log.append(1))\nmodel[1].register_full_backward_hook(fault)"
    setup = f"model[2]._forward_hooks.clear()\n{setup}"
    assert "succeeded" in run(notebook, setup, f"%%train_step --retries 3\n{loop('')}", 3).text
    assert notebook["log"] == [1] * 4


GUARDED = """try:
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
    except:
        log.append("skipped")
    opt.step()
"""


@pytest.mark.parametrize(
    "cell", [f"for x, y in data:\n    {GUARDED}", "for x, y in data:\n    guarded(x, y)"]
)
def test_a_bare_except_does_not_swallow_the_end_of_an_attempt(notebook, cell):
    setup = f"def guarded(x, y):\n    {GUARDED}"
    run(notebook, setup, cell, None)
    expected = state_of(notebook)
    assert "in each mode" in run(notebook, setup, f"%%train_step --compare\n{cell}", None).text
    assert state_of(notebook) == expected

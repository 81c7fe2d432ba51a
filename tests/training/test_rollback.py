"""What a step may do before it runs out of memory: each is undone, or refused by name."""

import pytest

from tests.training.faults import SETUP, FailAt, state_of
from torchdebug._util.sizes import MIB

FAULT = """
class Fault:
    count = 0
    def __call__(self, module, batch, output):
        self.count += 1
        if self.count == failing_call and len(batch) and position >= 0:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
model[2].register_forward_hook(Fault())
position = 0
"""

BUFFER = """
class Buffer:
    def __init__(self): self.rows = np.ones(10**6)
    def add(self, row): self.rows[0] += row
    def sample(self): return float(self.rows[0])
buffer = Buffer()"""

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
    "long dict": ("by = {key: [] for key in range(300)}", "by[7].append(1)", "log.append(len(by[7]))"),
    "long item": ("by = {'a': [0] * 300}", "by['a'].append(1)", "log.append(len(by['a']))"),
    "large item": ("by = {'a': [torch.ones(10**4)]}", "by['a'][0][5] += 1", "seen += int(by['a'][0][5])"),
    "last record": ("rows = [{'n': 0} for _ in range(20000)]", "rows[-1]['n'] += 1", "seen += rows[-1]['n']"),
    "sampled buffer": (BUFFER, "x = x + buffer.sample()", ""),
    "a module's setting": ("model[0].seen = [0]", "model[0].seen[0] += 1", "seen += model[0].seen[0]"),
    "heap": ("import heapq; top = list(range(300))", "heapq.heappush(top, -1)", "log.append(sum(top))"),
    "out=": ("sums = np.zeros(10**5)", "np.add(sums, 1, out=sums)", "log.append(sums[0])"),
    "library's tensor": ("engine = torch.quasirandom.SobolEngine(8)", "x = x + engine.draw(6)", ""),
    "progress bar": ("import tqdm; bar = tqdm.tqdm(delay=99)", "bar.update()", "log.append(bar.n)"),
    "special method": (
        "class Timer:\n    def __enter__(self): log.append(1)\n    def __exit__(self, *_): pass",
        "with Timer(): pass",
        "",
    ),
    "property": ("class A: tick = property(lambda self: log.append(1))", "A().tick", ""),
    "keyword default": ("def tick(*, to=[]): to.append(1); return len(to)", "log.append(tick())", ""),
    "class attribute": ("class A: last = None", "log.append(A.last); A.last = len(log)", ""),
    "enum": ("import enum; Mode = enum.IntEnum('Mode', 'A B', module='__main__')", "log.append(+Mode.A)", ""),
    "item changed by a function": (
        "counts = [0] * 300\ndef bump(items): items[150] += 1",
        "bump(counts)",
        "log.append(counts[150])",
    ),
    "hidden state": (
        "h = torch.zeros(600, 3)",
        "h.detach_(); h = h + critic(h)",
        "log.append(h.sum().item())",
    ),
    "long list that is only read": (
        "rows = [collections.UserDict(x=x) for x, _ in data * 80]\ndef note(to, what): to.append(what)",
        "note(log, len(rows[len(log)].items()))",
        "",
    ),
    "library's cache": (
        "dice = torch.distributions.Categorical(logits=torch.ones(3))",
        "y = dice.sample([6])",
        "",
    ),
    "assigned gradient": (
        "w = critic[0].bias",
        "w.grad = w.detach() + (0 if w.grad is None else w.grad)",
        "critic_opt.step(); critic_opt.zero_grad()",
    ),
    "the fault's names": (
        "meter.count, batch = 0, []",
        "position += 1; meter.count += 1; batch.append(1)",
        "log.append((position, len(batch)))",
    ),
}

REFUSED = {
    "it may have moved on": ("it = (each for each in data * 2)", "x, y = (lambda: next(it))()"),
    "it has moved on": ("it = iter(data * 3)", "next(it); x, y = [*zip(it, 'a')][0][0]"),
    "rows, a part of table,": ("table = np.ones((10**5, 8))", "rows = table[:6]; rows *= 2"),
    "x, a part of table,": ("table = np.ones((10**5, 8), 'f')", "x = torch.from_numpy(table[:6]); x += 1"),
    "frame has moved on": ("import pandas; frame = pandas.DataFrame({'n': [0]})", "frame.loc[0, 'n'] += 1"),
    "buffer.rows may have changed, and is too large": (BUFFER, "buffer.add(1)"),
    "loop changes items of rows": ("rows = [{'n': 0} for _ in range(2000)]", "rows[seen]['n'] += 1"),
    "todo is too long": ("todo = data * 2600\ndef take(items): return items.pop()", "x, y = take(todo)"),
    "in place; --snapshot step": ("critic.requires_grad_(False)", "critic[0].weight.mul_(0.9)"),
    "changed gradients without backward": (
        "w = critic[0].bias; w.grad = torch.ones(8)",
        "w.grad = w.grad + 1",
    ),
    "without backward; --snapshot": ("w = critic[0].bias; w.grad = torch.ones(8)", "w.grad.data.add_(1)"),
    "changes items of meters": ("meters = [Meter() for _ in range(300)]", "meters[150].total += 1"),
    "one, a part of meters": ("meters = [Meter() for _ in range(300)]", "one = meters[150]; one.update(1)"),
    "items of rows": (
        "rows = [{'n': 0} for _ in range(300)]\ndef bump(row): row['n'] += 1",
        "bump(rows[9])",
    ),
    "items of noisy": (
        "noisy = [torch.ones(2) for _ in range(300)]\ndef shake(x): x += 1",
        "shake(noisy[9])",
    ),
    "env.inner.inner may have moved on": ("env = Box(inner=Box(inner=Env()))", "env.inner.inner.step()"),
    "graph.store has changed": ("graph = Box(store={'x': data[0][0]})", "graph.add_noise()"),
    "box.inner.state has changed": ("box = Box(inner=Box(state=np.zeros(3)))", "box.inner.advance()"),
}

LIBRARY = """
class Box:
    def __init__(self, **attributes): vars(self).update(attributes)
    def add_noise(self): self.store["x"] = self.store["x"] + 1
    def advance(self): self.state += 1
class Env:
    def step(self): pass
    def reset(self): pass
"""


@pytest.fixture(autouse=True)
def library(notebook, tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "a_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    notebook.run("from a_library import Box, Env")


def loop(before, after=""):
    return f"""for x, y in data:
    {before}
    opt.zero_grad()
    F.cross_entropy(model(x), y).backward()
    {after}
    opt.step()
"""


def run(notebook, setup, cell, failing_call):
    notebook.run(f"{SETUP}{FAULT}{setup}\nfailing_call = {failing_call}")
    return notebook.attempt(cell)


@pytest.mark.parametrize("name", UNDONE)
def test_undone(notebook, name):
    setup, *parts = UNDONE[name]
    assert run(notebook, setup, loop(*parts), None).error is None
    expected = state_of(notebook)
    assert "succeeded" in run(notebook, setup, f"%%train_step --retries 3\n{loop(*parts)}", 3).text
    assert state_of(notebook) == expected


@pytest.mark.parametrize("reason", REFUSED)
def test_refused(notebook, reason):
    setup, before = REFUSED[reason]
    if "pandas" in setup:
        pytest.importorskip("pandas")
    cell = run(notebook, setup, f"%%train_step --retries 3\n{loop(before)}", 3)
    assert "out of memory" in str(cell.error) and reason in cell.text


def test_compare_does_not_step_an_environment_twice(notebook):
    cell = run(notebook, "env = Env()", f"%%train_step --compare\n{loop('env.step()')}", None)
    assert "--compare could not take the first step back: env may have moved on" in cell.text


BUILDS_ITS_MODEL = """
fault = Fault()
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


@pytest.mark.parametrize("draw", ["next(it)", "(lambda: next(it))()"])
def test_a_failure_inside_next_is_refused(notebook, draw):
    setup = """
def collate(batch):
    if next(calls) == 2: torch.empty(1 << 50)
    return batch
import itertools; calls = itertools.count()
it = iter(torch.utils.data.DataLoader(data, None, collate_fn=collate))"""
    cell = run(notebook, setup, f"%%train_step --retries 3\n{loop(f'x, y = {draw}')}", None)
    assert "it failed inside next()" in cell.text and cell.error is not None


@pytest.mark.parametrize("failing_call", [2, 8])
def test_an_epoch_with_persistent_workers_is_refused(notebook, failing_call):
    setup = "loader = torch.utils.data.DataLoader(data, None, num_workers=1, persistent_workers=True)"
    cell = run(notebook, setup, "%%train_step --snapshot epoch\nfor _ in 'ab': train(loader)", failing_call)
    assert cell.error is not None and "no   the state can be restored (loader" in cell.text


@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook"])
def test_what_a_tensors_hook_logs_is_undone(notebook, kind):
    setup = f"model[3].bias.{kind}(lambda _: log.append(1))\nmodel[1].register_full_backward_hook(Fault())"
    setup = f"model[2]._forward_hooks.clear()\n{setup}"
    assert "succeeded" in run(notebook, setup, f"%%train_step --retries 3\n{loop('')}", 3).text
    assert notebook["log"] == [1] * 4


def test_an_error_that_is_raised_again_with_context_is_no_injected_fault(notebook):
    setup = """
def step(x, y):
    global seen
    seen += 1
    try:
        F.cross_entropy(model(x), y).backward()
    except RuntimeError as error:
        if seen > 0: raise RuntimeError(f"step {seen}: {error}") from error
    opt.step()"""
    notebook.run(f"{SETUP}{setup}")
    with FailAt(12):
        assert "succeeded" in notebook.run("%%train_step --retries 3\nfor x, y in data: step(x, y)").text
    assert notebook["seen"] == 4


def test_an_iterator_that_restarts_in_place_is_refused(notebook):
    setup = "loader = torch.utils.data.DataLoader(data, None, num_workers=1, persistent_workers=True)"
    before = "try: x, y = next(it)\n    except StopIteration: x, y = next(it := iter(loader))"
    cell = run(
        notebook, f"{setup}\nit = iter(loader); list(it)", f"%%train_step --retries 3\n{loop(before)}", 1
    )
    assert "restarts an iterator in place" in cell.text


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


INJECTED = {
    "default list": "def hook(m, i, o, calls=[]):\n    calls.append(1)\n    if len(calls) == 2: raise OOM",
    "default count": "def hook(m, i, o, calls=iter(range(99))):\n    if next(calls) == 2: raise OOM",
    "global": "calls = 0\ndef hook(*_):\n    global calls\n    calls += 1\n    if calls == 2: raise OOM",
    "dict": "state = {'n': 0}\ndef hook(*_):\n    state['n'] += 1\n    if state['n'] == 2: raise OOM",
    "attribute": "def hook(m, i, o):\n    m.n += 1\n    if m.n == 2: raise OOM\nmodel[2].n = 0",
    "flag": "armed = True\ndef hook(*_):\n    global armed\n    if armed: armed = False; raise OOM",
}


@pytest.mark.parametrize("name", INJECTED)
def test_an_injected_fault_fires_only_once(notebook, name):
    setup = f"OOM = torch.OutOfMemoryError\n{INJECTED[name]}\nmodel[2].register_forward_hook(hook)"
    assert run(notebook, setup, f"%%train_step --retries 3 -o report\n{loop('')}", None).error is None
    assert len(notebook["report"].decisions) == 1

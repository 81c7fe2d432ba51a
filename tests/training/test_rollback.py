"""What a step may do before it runs out of memory: each is undone, or refused by name."""

import pytest

from tests.training.faults import SETUP, state_of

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
    "the drill's names": (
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
    "todo is too long": ("todo = data * 99\ndef take(items): return items.pop()", "x, y = take(todo)"),
    "in place; --snapshot step": ("critic.requires_grad_(False)", "critic[0].weight.mul_(0.9)"),
}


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
    assert "succeeded" in run(notebook, setup, f"%%train_step\n{loop(*parts)}", 3).text
    assert state_of(notebook) == expected


@pytest.mark.parametrize("reason", REFUSED)
def test_refused(notebook, reason):
    setup, before = REFUSED[reason]
    if "pandas" in setup:
        pytest.importorskip("pandas")
    cell = run(notebook, setup, f"%%train_step\n{loop(before)}", 3)
    assert "out of memory" in str(cell.error) and reason in cell.text


def test_an_iterator_that_restarts_in_place_is_refused(notebook):
    setup = "loader = torch.utils.data.DataLoader(data, None, num_workers=1, persistent_workers=True)"
    before = "try: x, y = next(it)\n    except StopIteration: x, y = next(it := iter(loader))"
    cell = run(notebook, f"{setup}\nit = iter(loader); list(it)", f"%%train_step\n{loop(before)}", 1)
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


DRILLS = {
    "default list": "def hook(m, i, o, calls=[]):\n    calls.append(1)\n    if len(calls) == 2: raise OOM",
    "default count": "def hook(m, i, o, calls=iter(range(99))):\n    if next(calls) == 2: raise OOM",
    "global": "calls = 0\ndef hook(*_):\n    global calls\n    calls += 1\n    if calls == 2: raise OOM",
    "dict": "state = {'n': 0}\ndef hook(*_):\n    state['n'] += 1\n    if state['n'] == 2: raise OOM",
    "attribute": "def hook(m, i, o):\n    m.n += 1\n    if m.n == 2: raise OOM\nmodel[2].n = 0",
    "helper's closure": """
def make():
    state = Meter()
    def is_due():
        state.total += 1
        return state.total == 2
    return is_due
is_due = make()
def hook(*_):
    if is_due(): raise OOM""",
}


@pytest.mark.parametrize("name", DRILLS)
def test_a_drill_fires_only_once(notebook, name):
    setup = f"OOM = torch.OutOfMemoryError\n{DRILLS[name]}\nmodel[2].register_forward_hook(hook)"
    assert run(notebook, setup, f"%%train_step -o report\n{loop('')}", None).error is None
    assert len(notebook["report"].decisions) == 1

"""What recording and watching cost, and how that grows with the steps and the layers."""

import contextlib
import gc
import io
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchdebug
from benchmarks import models
from benchmarks.timing import seconds, verdict
from torchdebug._util.sizes import MIB

OPERATIONS = 500
SMALL_STEP = 0.020

LOAD = """
import time
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
started = time.perf_counter()
shell.run_line_magic("load_ext", "torchdebug")
print(time.perf_counter() - started)
"""

CELL = """
starts = []
for _ in range(300):
    starts.append(time.process_time())
    opt.zero_grad()
    forward().backward()
    opt.step()
"""


class Idle(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def recording() -> None:
    start = torch.randn(16, requires_grad=True)

    def chain(x: torch.Tensor) -> torch.Tensor:
        for _ in range(OPERATIONS // 2):
            x = (x + start).sin()
        return x

    def inside(context: Callable[[], Any]) -> torch.Tensor:
        with context():
            return chain(start)

    def selective() -> Any:
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    contenders = {
        "plain": lambda: chain(start),
        "torch.utils.checkpoint": lambda: checkpoint(chain, start, use_reentrant=False),
        "the same, selective": lambda: checkpoint(chain, start, use_reentrant=False, context_fn=selective),
        "a dispatch mode that does nothing": lambda: inside(Idle),
        "gradient_checkpoint_scope": lambda: inside(torchdebug.gradient_checkpoint_scope),
    }
    table = [{name: seconds(function) for name, function in contenders.items()} for _ in range(40)]
    micros = {name: statistics.median(row[name] for row in table) / OPERATIONS * 1e6 for name in contenders}
    print("One small operation: " + ", ".join(f"{name} {value:.1f} us" for name, value in micros.items()))


def small_workload() -> models.Workload:
    """With the largest batch for which a step, its update included, is within `SMALL_STEP` on this host."""

    def step_seconds(workload: models.Workload) -> float:
        optimizer = torch.optim.AdamW(workload.model.parameters())
        return min(seconds(lambda: (workload.loss().backward(), optimizer.step())) for _ in range(20))

    batch = 1
    while step_seconds(models.small_transformer(batch + 1)) <= SMALL_STEP:
        batch += 1
    return models.small_transformer(batch)


def watching() -> None:
    """In a real shell, with the loop in the cell."""
    from IPython.core.interactiveshell import InteractiveShell

    shell, workload = InteractiveShell.instance(), small_workload()
    shell.run_line_magic("load_ext", "torchdebug")
    shell.user_ns.update(model=workload.model, forward=workload.loss, time=time)
    shell.run_cell("import torch; opt = torch.optim.AdamW(model.parameters())")

    def run(magic: str) -> tuple[float, float]:
        with contextlib.redirect_stdout(io.StringIO()):
            whole = seconds(lambda: shell.run_cell(magic + CELL).raise_error())
        steps = [late - early for early, late in itertools.pairwise(shell.user_ns["starts"])]
        return statistics.median(steps), whole - statistics.median(steps) * (len(steps) + 1)

    rounds = [(*run(""), *run("%%train_step --checkpoint off")) for _ in range(7)]
    step, extra = (
        statistics.median(each) for each in zip(*((row[0], row[3] - row[1]) for row in rounds), strict=True)
    )
    print(f"300 steps of {step * 1000:.0f} ms; the run's fixed costs come to {extra:.1f} s")
    verdict("--checkpoint off, the median step", statistics.median(row[2] / row[0] for row in rounds), 1.15)


def short_step() -> None:
    """With default options, on a step of a few milliseconds whose peak is in the update."""
    from IPython.core.interactiveshell import InteractiveShell

    shell, workload = InteractiveShell.instance(), models.mlp(layers=8, width=256, batch=32)
    shell.run_line_magic("load_ext", "torchdebug")
    shell.user_ns.update(model=workload.model, forward=workload.loss, time=time)
    shell.run_cell("import torch; opt = torch.optim.AdamW(model.parameters())")

    def mean_step(magic: str) -> float:
        with contextlib.redirect_stdout(io.StringIO()):
            shell.run_cell(magic + CELL).raise_error()
        starts = shell.user_ns["starts"]
        return (starts[-1] - starts[0]) / (len(starts) - 1)

    rounds = [(mean_step(""), mean_step("%%train_step")) for _ in range(3)]
    print(f"300 steps of {statistics.median(plain for plain, _ in rounds) * 1000:.1f} ms")
    verdict("default options, the mean step", statistics.median(ours / plain for plain, ours in rounds), 1.3)


def long_run() -> None:
    workload = models.mlp(layers=1, width=4, batch=2)
    optimizer, marks = torch.optim.SGD(workload.model.parameters()), []

    def step() -> None:
        optimizer.zero_grad()
        workload.loss().backward()
        optimizer.step()

    with torchdebug.TrainingRun(workload.model, optimizer) as run:
        for _ in range(5):
            marks.append(
                (seconds(lambda: [run.step(step) for _ in range(20_000)]), psutil.Process().memory_info().rss)
            )
    print(f"100,000 steps: the last 80,000 added {(marks[-1][1] - marks[0][1]) / MIB:.1f} MiB")
    verdict("the last 20,000 steps over the first", marks[-1][0] / marks[0][0], 1.25)


def deep_model() -> None:
    def per_layer(layers: int) -> float:
        """The mean, as Python's full collections fall on every step of one model and on few of the other."""
        workload, steps = models.mlp(layers=layers), range(4 + 20_000 // layers)
        with torchdebug.TrainingRun(workload.model) as run:
            times = [seconds(lambda: run.step(lambda: workload.loss().backward())) for _ in steps]
        return statistics.mean(times[4:]) / layers

    print("1,000 layers")
    verdict("time per layer over that with 100", per_layer(1000) / per_layer(100), 1.25)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("%load_ext")
    verdict("loading", float(subprocess.check_output([sys.executable, "-c", LOAD])), 0.2, " s")
    for benchmark in (recording, watching, short_step, long_run, deep_model):
        gc.collect()
        benchmark()

"""Peak memory and time of forward and backward: torchdebug against torch.utils.checkpoint."""

import contextlib
import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchdebug
from benchmarks import models
from benchmarks.peak import peak_of
from benchmarks.timing import keep_freed_memory, seconds, verdict
from torchdebug._util.sizes import MIB
from torchdebug.memory.meter import CpuMeter
from torchdebug.reports.figures import BLUE, GREY, ORANGE, new_figure, to_png

LEAST_SECONDS, LEAST_TURNS = 50, 24
SETTLING_STEPS = 4
PICTURE = Path("build/memory-against-time.png")
PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default]


class Row(NamedTuple):
    peak: int
    time: float
    """Over that of a plain step."""
    doubt: float
    """Half the width of the time's 95% interval."""


@contextlib.contextmanager
def per_block(workload: models.Workload, **options: Any) -> Iterator[None]:
    for block in workload.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, **options)
    yield
    for block in workload.blocks:
        del block.forward


def step(workload: models.Workload) -> None:
    workload.loss().backward()
    workload.model.zero_grad()


def against_plain(workload: models.Workload, contender: Callable[[], Any]) -> Row:
    """The peak and relative time of the step that `contender` gives, run in turns with plain steps.

    Each side has a thread of its own, since a run watches only the thread that entered it. Each step is
    compared with its neighbour, since a shared host's speed drifts.
    """

    def race() -> Row:
        with contender() as its_step:
            for _ in range(SETTLING_STEPS):
                its_step()
            ratios, end = list[float](), time.monotonic() + LEAST_SECONDS
            while time.monotonic() < end or len(ratios) < LEAST_TURNS:
                ratios.append(seconds(its_step) / plain.submit(seconds, lambda: step(workload)).result())
            low, median, high = statistics.quantiles(ratios)
            notch = 1.57 * (high - low) / len(ratios) ** 0.5  # As in a box plot.
            return Row(peak_of(its_step), median, notch)

    with ThreadPoolExecutor(1) as plain, ThreadPoolExecutor(1) as own:
        plain.submit(step, workload).result()
        return own.submit(race).result()


def peer(workload: models.Workload, **options: Any) -> Row:
    def checkpointed_step() -> None:
        with per_block(workload, **options):
            step(workload)

    return against_plain(workload, lambda: contextlib.nullcontext(checkpointed_step))


def ours(workload: models.Workload, allowance: float | None = None, **options: Any) -> Row:
    """`allowance` is the limit, above what rests in memory."""
    gc.collect()
    limit = None if allowance is None else CpuMeter().read().allocated + int(allowance)

    @contextlib.contextmanager
    def watched() -> Iterator[Callable[[], None]]:
        with torchdebug.TrainingRun(workload.model, limit=limit, **options) as run:
            yield functools.partial(run.step, step, workload)
        assert not run.report.decisions, run.report

    return against_plain(workload, watched)


def measure(name: str, workload: models.Workload) -> dict[str, Row]:
    # Plain against itself shows the noise.
    rows = {"plain": against_plain(workload, lambda: contextlib.nullcontext(lambda: step(workload)))}
    plain, rows["checkpoint per block"] = rows["plain"].peak, peer(workload)
    if name == "GPT-2":
        selective = functools.partial(create_selective_checkpoint_contexts, PRODUCTS)
        rows["selective checkpoint"] = peer(workload, context_fn=selective)
        rows["fit, a third"] = ours(workload, plain / 3, checkpoint="fit")
    rows["all"] = ours(workload)
    rows["fit, 55%"] = ours(workload, 0.55 * plain, checkpoint="fit")
    rows["fit, with room"] = ours(workload, checkpoint="fit")
    rows["off"] = ours(workload, checkpoint="off")
    print(name)
    for label, row in rows.items():
        print(f"  {label:22}{row.peak / MIB:7.1f} MiB {row.time:5.2f}x +- {row.doubt:.2f}")
    block = rows["checkpoint per block"]
    verdict("all, peak over per block", rows["all"].peak / block.peak, 1)
    verdict("fit at 55%, peak over plain", rows["fit, 55%"].peak / plain, 0.55)
    verdict("fit at 55%, time over per block", rows["fit, 55%"].time / block.time, 0.88)
    if name == "GPT-2":
        verdict("fit at a third, time over plain", rows["fit, a third"].time, 1.22)
    return rows


def draw(results: dict[str, dict[str, Row]]) -> None:
    with new_figure(9, 3.4) as figure:
        for axes, (name, rows) in zip(figure.subplots(1, len(results)), results.items(), strict=True):
            for label, (peak, ratio, _) in rows.items():
                if label not in ("off", "fit, with room"):  # They lie on top of plain.
                    colour = GREY if label == "plain" else ORANGE if "checkpoint" in label else BLUE
                    point = peak / MIB, ratio
                    axes.plot(*point, "o", color=colour)
                    offset, side = ((-4, -12), "right") if colour == BLUE else ((6, 4), "left")
                    axes.annotate(label, point, offset, textcoords="offset points", color=colour, ha=side)
            axes.set(title=name, xlabel="peak, MiB", ylabel="time over plain", ymargin=0.15)
            axes.set_xlim(0, 1.2 * rows["plain"].peak / MIB)
    PICTURE.parent.mkdir(exist_ok=True)
    PICTURE.write_bytes(to_png(figure))
    print(f"The picture is {PICTURE}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_freed_memory()
    draw({"GPT-2": measure("GPT-2", models.gpt2()), "ResNet": measure("ResNet", models.resnet())})

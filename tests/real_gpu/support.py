"""Training a workload with and without torchdebug, making it fail, and comparing the results."""

import gc
import hashlib
import logging
import os
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from tests.real_gpu.machine import IS_SIMULATED
from torchdebug import TrainingRun
from torchdebug.reports.run import RunReport

MODES = ("off", "all", "fit")
STEPS = 4

logging.getLogger("torchdebug").setLevel(logging.ERROR)


@dataclass
class Trained:
    values: dict[str, str]
    """A digest of each weight, buffer and tensor of the optimizer. Empty in a dry run."""
    offset: int
    """Of CUDA's generator, which is real in a dry run too."""
    peak: int
    report: RunReport | None


def ordinary_step(work, optimizer, number):
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss = work.loss()
    loss.backward()
    optimizer.step()


def train(build, step=ordinary_step, *, fused=None, **options):
    """Train `build()` in deterministic mode: plain, or under a `TrainingRun` if there are options."""
    torch.use_deterministic_algorithms(True)
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    work = build()
    optimizer = torch.optim.AdamW(work.model.parameters(), 1e-4, fused=fused)
    with TrainingRun(work.model, optimizer, **options) if options else nullcontext() as run:
        torch.cuda.reset_peak_memory_stats()
        for number in range(STEPS):
            run.step(step, work, optimizer, number) if run else step(work, optimizer, number)
    peak = run.report.peak if run else torch.cuda.max_memory_allocated()
    tensors = work.model.state_dict()
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer.{index}.{name}": tensor for name, tensor in state.items()}
    values = {} if IS_SIMULATED else {name: digest(tensor) for name, tensor in tensors.items()}
    return Trained(values, torch.cuda.default_generators[0].get_offset(), peak, run.report if run else None)


def digest(tensor):
    assert tensor.isfinite().all(), "training diverged, so equal bits would prove nothing"
    return hashlib.sha1(tensor.reshape(-1).view(torch.uint8).cpu().numpy()).hexdigest()


def assert_same(plain, ours, what):
    assert ours.offset == plain.offset, f"{what}: the generator is at {ours.offset}, not {plain.offset}"
    differing = [name for name in plain.values if ours.values[name] != plain.values[name]]
    assert not differing, f"{what}: {len(differing)} of {len(plain.values)} tensors differ, as {differing[0]}"


def arm():
    """Make the next `fail_if_armed` fail. The flag is in the environment, which no rollback restores."""
    os.environ["TORCHDEBUG_TEST_ARMED"] = "1"


def fail_if_armed(*_):
    """Run out of memory in the real allocator."""
    if os.environ.pop("TORCHDEBUG_TEST_ARMED", None):
        torch.empty(2**42, dtype=torch.uint8, device="cuda")


def assert_recovers(build, step, **options):
    """`step` calls `fail_if_armed`. The run must retry once, and end as plain training does."""
    plain = train(build, step, fused=options.get("fused"))
    arm()
    ours = train(build, step, **{"checkpoint": "all", **options})
    assert [decision.retried for decision in ours.report.decisions] == [True], ours.report
    assert_same(plain, ours, "after a retry")

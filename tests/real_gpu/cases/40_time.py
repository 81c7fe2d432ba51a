"""Wall time a step, as a ratio to plain training. These are figures, and no ratio fails."""

import statistics
import time
from contextlib import nullcontext
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from tests.real_gpu.machine import IS_SIMULATED
from tests.real_gpu.support import MODES, ordinary_step
from tests.real_gpu.workloads import gpt2, resnet18
from torchdebug import TrainingRun

WARM_UP, TIMED = (0, 1) if IS_SIMULATED else (5, 15)


def seconds_a_step(build, mode):
    work = build()
    optimizer, times = torch.optim.AdamW(work.model.parameters(), 1e-4), []
    for block in work.blocks if mode == "by hand" else ():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    with TrainingRun(work.model, optimizer, checkpoint=mode) if mode in MODES else nullcontext() as run:
        step = partial(run.step, ordinary_step) if run else ordinary_step
        for number in range(WARM_UP + TIMED):
            started = time.perf_counter()
            step(work, optimizer, number)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - started)
    return statistics.median(times[WARM_UP:])


def ratios(build):
    plain = seconds_a_step(build, "plain")
    others = {mode: round(seconds_a_step(build, mode) / plain, 2) for mode in ("by hand", *MODES)}
    return {} if IS_SIMULATED else {"plain seconds": plain, "times plain": others}


def check_gpt2():
    return ratios(gpt2)


def check_resnet18():
    return ratios(resnet18)

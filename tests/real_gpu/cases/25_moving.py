"""Tensors that have been to the host and back give the bits of plain training, and what that costs."""

import io
import time

import torch

from tests.real_gpu.machine import IS_SIMULATED
from tests.real_gpu.support import assert_same, train
from tests.real_gpu.workloads import gpt2
from torchdebug.memory import moved

IDLE = 2**28


def with_idle_buffer():
    """The dry run's model is too small to have anything worth moving."""
    work = gpt2()
    work.model.register_buffer("idle", torch.zeros(IDLE // 4, device="cuda"))
    return work


def timed(**options):
    started = time.perf_counter()
    trained = train(with_idle_buffer, **options)
    return trained, time.perf_counter() - started


def check_training_under_a_limit_that_checkpointing_cannot_meet():
    plain, (least, usual) = train(with_idle_buffer), timed(checkpoint="all")
    ours, seconds = timed(checkpoint="all", limit=least.peak * 15 // 16 - IDLE * (not IS_SIMULATED))
    assert ours.report.moved and not moved.MOVED, ours.report
    assert_same(plain, ours, "after moving")
    return {"moved": ours.report.moved, "time over checkpointing alone": seconds / usual}


def check_a_kernel_on_a_moved_storage():
    """This is what a tensor that stays on the host after the cell depends on."""
    expected = torch.arange(2.0**24)
    tensor = expected.cuda()
    started = time.perf_counter()
    moved.move_to_host(tensor.untyped_storage())
    seconds = time.perf_counter() - started
    doubled = (tensor * 2).cpu()
    torch.save(tensor, saved := io.BytesIO())
    moved.move_back(tensor.untyped_storage())
    assert IS_SIMULATED or torch.equal(doubled, expected * 2)
    assert torch.equal(torch.load(io.BytesIO(saved.getvalue()), "cpu"), expected)
    assert torch.equal(tensor.cpu(), expected)
    return {"bytes a second to the host": tensor.nbytes / seconds}

"""Capping a device's tensor memory, and how much of it the allocator can really get."""

import os
import sys
from collections.abc import Callable
from functools import partial

import torch

from torchdebug._exceptions import OptionError, UnavailableError
from torchdebug._torch_private import unavailable
from torchdebug._torch_private.cuda import allocator_settings, set_allocator_settings
from torchdebug._torch_private.dispatch import WATCHING
from torchdebug.memory.meter import Meter
from torchdebug.memory.tracker import TrackingMeter

USABLE_SHARE = 0.9
"""A step that fills more of a GPU than this loses the rest to gaps between its blocks."""


def impose(meter: Meter, limit: int) -> Callable[[], None]:
    """Make allocations past `limit` raise `torch.OutOfMemoryError`. Returns the undo."""
    if isinstance(meter, TrackingMeter):
        if reason := unavailable(WATCHING):
            raise OptionError(f"--limit cannot work on the CPU; leave it out. {reason}")
        meter.limit = limit
        return partial(setattr, meter, "limit", None)
    if (before := _fraction(meter)) is None:
        raise OptionError(f"this torch cannot limit the memory of {meter.name}; leave --limit out")
    setter = torch.get_device_module(meter.device).set_per_process_memory_fraction
    setter(min(before, limit / meter.capacity()), meter.device)
    return partial(setter, before, meter.device)


def obtainable(meter: Meter) -> int:
    """The most that this process could have: within the limit, and less what other processes hold."""
    capacity = meter.capacity()
    free = capacity - meter.other_processes()
    if isinstance(meter, TrackingMeter):
        free -= meter.resident_size() - meter.allocated
        return min(free, meter.limit or free)
    return min(free, int(capacity * (_fraction(meter) or 1)))


def expand_segments(meter: Meter) -> Callable[[], None] | None:
    """Switch CUDA's allocator to expandable segments. Returns the undo, or None if that is not ours to do."""
    before = allocator_settings() or os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    if (
        meter.device.type != "cuda"
        or sys.platform != "linux"
        or torch.cuda.get_allocator_backend() != "native"
    ):
        return None
    if "expandable_segments" in before:
        return (lambda: None) if "expandable_segments:True" in before else None

    def switch(value: bool) -> None:
        set_allocator_settings(f"{before},expandable_segments:{value}".lstrip(","))

    def undo() -> None:
        switch(False)
        set_allocator_settings(before)

    try:
        switch(True)
    except UnavailableError:
        return None
    meter.release_cache()
    return undo


def _fraction(meter: Meter) -> float | None:
    getter = getattr(torch.get_device_module(meter.device), "get_per_process_memory_fraction", None)
    return None if getter is None else float(getter(meter.device))

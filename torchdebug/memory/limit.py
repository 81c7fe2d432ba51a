"""Capping a device's tensor memory, and how much of it the allocator can really get."""

from collections.abc import Callable
from functools import partial

import torch

from torchdebug._torch_private import unavailable
from torchdebug._torch_private.dispatch import WATCHING
from torchdebug._util.exceptions import OptionError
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
    if (before := memory_fraction(meter)) is None:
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
    return min(free, int(capacity * (memory_fraction(meter) or 1)))


def memory_fraction(meter: Meter) -> float | None:
    getter = getattr(torch.get_device_module(meter.device), "get_per_process_memory_fraction", None)
    return None if getter is None else float(getter(meter.device))

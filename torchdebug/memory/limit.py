"""Capping a device's tensor memory, and how much of it the allocator can really get."""

from collections.abc import Callable
from functools import partial

import torch

from torchdebug._exceptions import OptionError
from torchdebug._sizes import MIB
from torchdebug._torch_private import unavailable
from torchdebug._torch_private.cuda import allocator_settings, set_allocator_settings
from torchdebug._torch_private.dispatch import WATCHING
from torchdebug.memory.meter import Meter
from torchdebug.memory.tracker import TrackingMeter

_LEAST_SPLIT_MIB = 128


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


def keep_large_blocks_whole(size: int) -> Callable[[], None]:
    """Stop CUDA's allocator from cutting up cached blocks of this size or more. Returns the undo.

    Otherwise the activations that a plan keeps settle in the blocks that the last step's logits left, and
    this step's logits find no room although enough is free.
    """
    before = allocator_settings()
    is_users_choice = any(key in (before or "") for key in ("max_split_size_mb", "expandable_segments:True"))
    if before is None or is_users_choice or torch.cuda.get_allocator_backend() != "native":
        return lambda: None
    set_allocator_settings(
        ",".join(filter(None, [before, f"max_split_size_mb:{max(size // MIB, _LEAST_SPLIT_MIB)}"]))
    )
    return partial(set_allocator_settings, before)


def _fraction(meter: Meter) -> float | None:
    getter = getattr(torch.get_device_module(meter.device), "get_per_process_memory_fraction", None)
    return None if getter is None else float(getter(meter.device))

"""Switching CUDA's allocator to expandable segments for a while, where the driver allows them."""

import sys
from collections.abc import Callable

import torch

from torchdebug._torch_private.cuda import set_allocator_settings
from torchdebug._torch_private.dispatch import unobserved
from torchdebug._util.exceptions import UnavailableError
from torchdebug._util.oom import out_of_memory
from torchdebug.memory.allocator import settings_in_force
from torchdebug.memory.meter import Meter

_refused: set[str] = set()
"""The devices whose driver has refused them, as on WSL2 and some virtual GPUs."""


def expand_segments(meter: Meter) -> Callable[[], None] | None:
    """Turn expandable segments on, and return the undo. None if they cannot be had or the user said no."""
    if meter.device.type != "cuda" or sys.platform != "linux" or meter.name in _refused:
        return None
    if torch.cuda.get_allocator_backend() != "native":
        return None
    before = settings_in_force()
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
    try:
        _make_segment(meter)
    except RuntimeError as error:
        if not out_of_memory(error):
            _refused.add(meter.name)
        undo()
        return None
    meter.release_cache()
    return undo


def _make_segment(meter: Meter) -> None:
    """Try the driver. On a new stream no cached block can serve, and a failed segment harms nobody."""
    fraction = meter.memory_fraction()
    try:
        torch.cuda.set_per_process_memory_fraction(1.0, meter.device)  # Memory may be at its limit.
        with unobserved(), torch.cuda.stream(torch.cuda.Stream(meter.device)):
            torch.empty(1, dtype=torch.uint8, device=meter.device)
    finally:
        torch.cuda.set_per_process_memory_fraction(fraction or 1.0, meter.device)

"""Gives memory back: caches, garbage, and references that are not the user's variables."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torchdebug._torch_private.cuda import release_workspaces
from torchdebug._util.sizes import MIB
from torchdebug.memory.census import Deadline, runs_eagerly
from torchdebug.memory.holders import Attribution
from torchdebug.memory.meter import Meter, meters
from torchdebug.memory.report import report_on
from torchdebug.memory.scopes import Tier, scopes_of
from torchdebug.reports.memory import DeviceReset, Release, ResetReport, Role

_YOUNG = 1
_ALL = 2
_YOUNG_COLLECTIONS_PER_FULL = 1000
_MOST_NAMED = 3
_SECONDS = 5.0


@runs_eagerly
def reset_caches() -> ResetReport:
    """Collect garbage, then have the CPU and each accelerator in use release its cache.

    No live tensor is touched and no CUDA context is started. The report has each device's memory before
    and after.
    """
    return reset_devices(meters())


def reset_devices(
    chosen: Sequence[Meter], first: Callable[[], object] | None = None, *, is_full: bool = True
) -> ResetReport:
    """Do `reset_caches` for these meters only. `first` is called beforehand, and what it frees counts too.

    Without `is_full`, only the young generations of garbage are collected, which is much quicker.
    """
    before = [meter.read() for meter in chosen]
    if first is not None:
        first()
    gc.collect(_ALL if is_full else _YOUNG)
    problems = [_release_cache(meter) for meter in chosen]
    resets = [
        DeviceReset(meter.name, reading, meter.read(), problem)
        for meter, reading, problem in zip(chosen, before, problems, strict=True)
    ]
    return ResetReport(tuple(resets))


def release(let_go: Callable[[], Sequence[str]], namespace: Mapping[str, Any]) -> Release:
    """Call `let_go`, which drops references and says what they were, then reset the caches."""
    released: list[str] = []

    def first() -> None:
        released.extend(let_go())
        release_workspaces()

    reset = reset_devices(meters(), first)
    devices = report_on(scopes_of(namespace)).devices
    accelerators = [device for device in devices if device.device != "cpu"]
    holders = []
    for device in accelerators or devices:
        for holder in device.holders:
            # A model's weights, gradients and optimizer state are not for deleting.
            size = sum(size for role, size in holder.sizes if role in (Role.GRAPHS, Role.OTHER))
            if size >= max(MIB, device.allocated / 20):
                holders.append((holder.name, size))
    return Release(tuple(released), reset.devices, tuple(holders[:_MOST_NAMED]))


def outputs_holding_tensors(namespace: Mapping[str, Any]) -> set[str]:
    """The entries of the output cache, as `Out[7]`, that keep memory which no variable keeps."""
    holdings = Attribution(scopes_of(namespace), Deadline(_SECONDS)).holdings
    return {
        each.variable
        for (who, _), holding in holdings.items()
        if who.tier is Tier.OUTPUT
        for each in (who, *holding.sharers)
    }


@contextmanager
def fewer_full_collections() -> Iterator[None]:
    """Space out the collections that walk every object of the process. Those of young objects are unchanged.

    A run makes many objects that live for a whole step. Python takes them for old ones, and would otherwise
    start a full collection every few steps.
    """
    young, middle, full = gc.get_threshold()
    ours = max(full, _YOUNG_COLLECTIONS_PER_FULL)
    gc.set_threshold(young, middle, ours)
    try:
        yield
    finally:
        young, middle, current = gc.get_threshold()
        if current == ours:  # Otherwise the user has set it since.
            gc.set_threshold(young, middle, full)


def _release_cache(meter: Meter) -> str:
    try:
        meter.release_cache()
    except RuntimeError as error:  # After a device-side assert, for one.
        return str(error).partition("\n")[0]
    return ""

"""Giving back the memory that no live tensor uses."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torchdebug.memory.eager import runs_eagerly
from torchdebug.memory.meter import Meter, meters
from torchdebug.reports.memory import DeviceReset, ResetReport

_YOUNG = 1
_ALL = 2
_YOUNG_COLLECTIONS_PER_FULL = 1000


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
    """`reset_caches` for these meters only, in the same order. What `first` lets go of counts as freed.

    Unless it `is_full`, only recent garbage is collected, which takes no time to speak of.
    """
    before = [meter.read() for meter in chosen]
    if first is not None:
        first()
    gc.collect(_ALL if is_full else _YOUNG)
    problems = [_release(meter) for meter in chosen]
    return ResetReport(
        tuple(
            DeviceReset(meter.name, reading, meter.read(), problem)
            for meter, reading, problem in zip(chosen, before, problems, strict=True)
        )
    )


@contextmanager
def fewer_full_collections() -> Iterator[None]:
    """Space out the collections that walk every object of the process. Those of young objects are unchanged.

    Recipes and savepoints live for a whole step, so Python takes them for old objects, and would otherwise
    start a full collection every few steps.
    """
    young, middle, full = gc.get_threshold()
    gc.set_threshold(young, middle, ours := max(full, _YOUNG_COLLECTIONS_PER_FULL))
    try:
        yield
    finally:
        if (now := gc.get_threshold())[2] == ours:
            gc.set_threshold(*now[:2], full)


def _release(meter: Meter) -> str:
    try:
        meter.release_cache()
    except RuntimeError as error:  # After a device-side assert, for one.
        return str(error).partition("\n")[0]
    return ""

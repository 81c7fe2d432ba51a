"""Giving back the memory that no live tensor uses."""

import gc
from collections.abc import Callable, Sequence

from torchdebug.memory.eager import runs_eagerly
from torchdebug.memory.meter import Meter, meters
from torchdebug.reports.reset import DeviceReset, ResetReport


@runs_eagerly
def reset_caches() -> ResetReport:
    """Collect garbage, then have the CPU and each accelerator in use release its cache.

    No live tensor is touched and no CUDA context is started. The report has each device's memory before
    and after.
    """
    return reset_devices(meters())


def reset_devices(chosen: Sequence[Meter], first: Callable[[], object] | None = None) -> ResetReport:
    """`reset_caches` for these meters only, in the same order. What `first` lets go of counts as freed."""
    before = [meter.read() for meter in chosen]
    if first is not None:
        first()
    gc.collect()
    problems = [_release(meter) for meter in chosen]
    return ResetReport(
        tuple(
            DeviceReset(meter.name, reading, meter.read(), problem)
            for meter, reading, problem in zip(chosen, before, problems, strict=True)
        )
    )


def _release(meter: Meter) -> str:
    try:
        meter.release_cache()
    except RuntimeError as error:  # After a device-side assert, for one.
        return str(error).partition("\n")[0]
    return ""

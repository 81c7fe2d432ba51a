"""One way to measure memory, whatever the device. To add a device, subclass `Meter` and list it below."""

# ruff: noqa: B027

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from torchdebug._torch_private.cuda import has_context
from torchdebug._util.exceptions import OptionError
from torchdebug.memory import host
from torchdebug.memory.census import live_storages
from torchdebug.reports.memory import Reading

USABLE_SHARE = 0.9
"""A step that fills more of a GPU than this loses the rest to gaps between its blocks."""


class Meter(ABC):
    """Measures one device, in bytes. It never waits for the device and never starts a context on it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.name = str(device)
        self._peak = 0

    @abstractmethod
    def read(self) -> Reading: ...

    @abstractmethod
    def capacity(self) -> int: ...

    @abstractmethod
    def release_cache(self) -> None:
        """Hand what no tensor uses back to the device. Raises RuntimeError if the device is broken."""

    @property
    def allocated(self) -> int:
        return self.read().allocated

    @property
    def is_exact(self) -> bool:
        """Whether `allocated` is up to date. A meter that counts tensors itself has to `start` first."""
        return True

    def skip_to_now(self) -> None:
        """Leave what has happened since the last reading out of the peak."""

    def start(self) -> None:
        """Begin to track each operator, if this meter can. That is slower, and makes the peak exact."""

    def stop(self) -> None:
        """End the tracking that `start` began."""

    def close(self) -> None:
        self.stop()

    def end_phase(self, kind: str, *, is_one_batch: bool) -> None:
        """Mark the end of a phase of a step, such as backward, for a meter that estimates peaks by phase."""

    def other_processes(self) -> int:
        """Return the bytes in use outside our allocator. On a GPU that includes this process's context."""
        return 0

    def impose(self, limit: int) -> Callable[[], None]:
        """Make allocations past `limit` raise `torch.OutOfMemoryError`. Return the undo."""
        if (before := self.memory_fraction()) is None:
            raise OptionError(f"this torch cannot limit the memory of {self.name}; leave --limit out")
        setter = torch.get_device_module(self.device).set_per_process_memory_fraction
        setter(min(before, limit / self.capacity()), self.device)
        return partial(setter, before, self.device)

    def memory_fraction(self) -> float | None:
        getter = getattr(torch.get_device_module(self.device), "get_per_process_memory_fraction", None)
        return None if getter is None else float(getter(self.device))

    def obtainable(self) -> int:
        """Return the most that our tensors could take: within the limit, and less what others hold."""
        capacity = self.capacity()
        return min(capacity - self.other_processes(), int(capacity * (self.memory_fraction() or 1)))

    def unreleasable(self) -> int:
        """Cache that a reset cannot return, because it shares its segments with live tensors."""
        return 0

    def is_peak_sampled(self) -> bool:
        """Return whether the peak is only a lower bound: the highest of the readings taken."""
        return False

    def reset_peak(self) -> None:
        self._peak = 0

    def _sampled(self, allocated: int, reserved: int) -> Reading:
        """Make a reading for a device that keeps no peak. The highest reading so far stands in for it."""
        self._peak = max(self._peak, allocated)
        return Reading(allocated, reserved, self._peak)


class CpuMeter(Meter):
    """Live tensor bytes and resident size. A reading lists every tensor, in tens of milliseconds."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    def read(self) -> Reading:
        allocated = sum(storage.nbytes() for storage in live_storages() if storage.device.type == "cpu")
        return self._sampled(allocated, self.resident_size())

    def resident_size(self) -> int:
        """Return what a reading gives as `reserved`, without listing the tensors."""
        return host.resident_size()

    def capacity(self) -> int:
        return host.capacity()

    def other_processes(self) -> int:
        return host.used_by_others()

    def release_cache(self) -> None:
        host.trim()


class Counters(NamedTuple):
    """The caching allocator's statistics, in bytes."""

    allocated: int = 0
    reserved: int = 0
    peak: int = 0
    total: int = 0
    """The sum of all allocations so far, freed or not."""


class CachingMeter(Meter):
    """PyTorch's caching allocator on one CUDA or XPU device. Its peak is torch's, and is never reset."""

    def __init__(self, device: torch.device) -> None:
        self._backend: Any = getattr(torch, device.type)
        index: int | None = device.index
        if index is None:
            index = self._backend.current_device() if self._backend.is_initialized() else 0
        super().__init__(torch.device(device.type, index))
        self._index = index

    def is_started(self) -> bool:
        if self.device.type == "cuda":
            return has_context(self._index)
        return self._statistic("reserved_bytes", "peak") > 0

    def read(self) -> Reading:
        now = self.counters()
        return Reading(now.allocated, now.reserved, now.peak)

    def counters(self) -> Counters:
        # memory_allocated and its like each flatten and sort all the statistics.
        statistics = self._backend.memory_stats_as_nested_dict(self._index)
        if not statistics:
            return Counters()
        allocated = statistics["allocated_bytes"]["all"]
        reserved = statistics["reserved_bytes"]["all"]
        return Counters(allocated["current"], reserved["current"], allocated["peak"], allocated["allocated"])

    def capacity(self) -> int:
        return int(self._backend.get_device_properties(self._index).total_memory)

    def other_processes(self) -> int:
        if not self.is_started():
            return 0
        try:
            free, total = self._backend.mem_get_info(self._index)
        except RuntimeError:  # A broken context, or an Intel driver that cannot say.
            return 0
        return max(0, int(total - free) - self.read().reserved)

    def unreleasable(self) -> int:
        return self._statistic("inactive_split_bytes")

    def rounding(self) -> int:
        """What the allocator handed out beyond the sizes that were asked for."""
        requested = self._statistic("requested_bytes")
        return max(0, self._statistic("allocated_bytes") - requested) if requested else 0

    def release_cache(self) -> None:
        if self.is_started():
            with self._backend.device(self._index):
                self._backend.empty_cache()

    def _statistic(self, name: str, which: str = "current") -> int:
        statistics = self._backend.memory_stats_as_nested_dict(self._index)
        return int(statistics[name]["all"][which]) if name in statistics else 0


class MpsMeter(Meter):
    """An Apple GPU. Torch reports no peak for it, and nothing about other processes."""

    def __init__(self) -> None:
        super().__init__(torch.device("mps", 0))

    def read(self) -> Reading:
        return self._sampled(torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory())

    def is_peak_sampled(self) -> bool:
        return True

    def capacity(self) -> int:
        return torch.mps.recommended_max_memory()

    def release_cache(self) -> None:
        torch.mps.empty_cache()


def meter_for(device: torch.device | str) -> Meter:
    """A new meter for `device`. A kind of device that torch reports nothing about gets the CPU's."""
    device = torch.device(device)
    if device.type in ("cuda", "xpu"):
        return CachingMeter(device)
    return MpsMeter() if device.type == "mps" else CpuMeter()


def meters() -> list[Meter]:
    """The accelerators that this process has already used, then the CPU."""
    candidates = [
        CachingMeter(torch.device(kind, index))
        for kind in ("cuda", "xpu")
        if getattr(torch, kind).is_initialized()
        for index in range(getattr(torch, kind).device_count())
    ]
    found: list[Meter] = [meter for meter in candidates if meter.is_started()]
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        found.append(MpsMeter())
    return [*found, CpuMeter()]

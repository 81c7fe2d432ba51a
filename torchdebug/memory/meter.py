"""One way to measure memory, whatever the device. To add a device, subclass `Meter` and list it below."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from torchdebug._torch_private.cuda import has_context
from torchdebug.memory import host
from torchdebug.memory.census import live_storages
from torchdebug.reports.memory import Reading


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

    def other_processes(self) -> int:
        """What is in use beyond our reserve. On a GPU that includes this process's own context."""
        return 0

    def unreleasable(self) -> int:
        """Cache that a reset cannot return, because it shares its segments with live tensors."""
        return 0

    def is_peak_sampled(self) -> bool:
        """Return whether the peak is only the most that has happened to be seen."""
        return False

    def reset_peak(self) -> None:
        self._peak = 0

    def _sampled(self, allocated: int, reserved: int) -> Reading:
        """For a device that keeps no peak: the most that was seen at a reading."""
        self._peak = max(self._peak, allocated)
        return Reading(allocated, reserved, self._peak)


class CpuMeter(Meter):
    """Live tensor bytes and resident size. A reading takes a census, so tens of milliseconds."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    def read(self) -> Reading:
        allocated = sum(storage.nbytes() for storage in live_storages() if storage.device.type == "cpu")
        return self._sampled(allocated, self.resident_size())

    def resident_size(self) -> int:
        """The `reserved` of a reading, without the census."""
        return host.resident_size()

    def capacity(self) -> int:
        return host.capacity()

    def other_processes(self) -> int:
        return host.used_by_others()

    def release_cache(self) -> None:
        host.trim()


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
        # memory_allocated and its like each flatten and sort all the statistics.
        if not (statistics := self._backend.memory_stats_as_nested_dict(self._index)):
            return Reading(0, 0, 0)
        allocated = statistics["allocated_bytes"]["all"]
        reserved = statistics["reserved_bytes"]["all"]
        return Reading(allocated["current"], reserved["current"], allocated["peak"])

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

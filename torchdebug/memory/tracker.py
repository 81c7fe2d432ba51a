"""Counting CPU tensors operation by operation, which gives the CPU a peak and lets it have a limit."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from torchdebug._torch_private import unavailable
from torchdebug._torch_private.dispatch import WATCHING, OperationMode
from torchdebug._torch_private.operators import Operator
from torchdebug._util.exceptions import OptionError
from torchdebug._util.sizes import format_size
from torchdebug.memory.census import live_storages
from torchdebug.memory.meter import CpuMeter
from torchdebug.memory.moved import MOVED
from torchdebug.reports.memory import Reading

UNCOUNTED: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
"""Torchdebug's own copies of tensors, which are no part of the user's peak or limit."""


class _Counted(weakref.ref[UntypedStorage]):
    """A weak reference to a storage, with the storage's `id` and the bytes that were counted for it."""

    __slots__ = ("key", "size")
    key: int
    size: int


class TrackingMeter(CpuMeter):
    """Exact for the tensors that operations return on this thread. It cannot see buffers inside an operation.

    Tracking costs some microseconds an operation. While it is off, readings are stale.
    """

    def __init__(self) -> None:
        super().__init__()
        self.limit: int | None = None
        self._allocated = 0
        self.operations = 0
        self._storages: dict[int, _Counted] = {}
        self._freed: list[_Counted] = []
        self._mode = _Tracking(self)

    @property
    def allocated(self) -> int:
        self._forget_freed()
        return self._allocated

    @property
    def is_exact(self) -> bool:
        return self._mode.is_active

    def start(self) -> None:
        if not self._mode.is_active:
            for storage in live_storages():
                if storage.device.type == "cpu" and storage not in UNCOUNTED:
                    self.count(storage)
            self._peak = max(self._peak, self.allocated)
            if not unavailable(WATCHING):
                self._mode.start()

    def stop(self) -> None:
        self._mode.stop()

    def close(self) -> None:
        super().close()
        self._forget_freed()
        self._storages.clear()

    def read(self) -> Reading:
        return Reading(self.allocated, self.resident_size(), self._peak)

    def reset_peak(self) -> None:
        self._peak = self.allocated

    def impose(self, limit: int) -> Callable[[], None]:
        if reason := unavailable(WATCHING):
            raise OptionError(f"--limit cannot work on the CPU; leave it out. {reason}")
        self.limit = limit
        return partial(setattr, self, "limit", None)

    def obtainable(self) -> int:
        besides_tensors = self.resident_size() - self.allocated
        free = self.capacity() - self.other_processes() - besides_tensors
        return min(free, self.limit or free)

    def admit(self, result: Any, *, may_refuse: bool) -> int:
        """Count an operation's result and return 0. If it is refused as over the limit, return its bytes."""
        new: list[int] = []
        added = self._count_in(result, new)
        if added > 0 and may_refuse and self.limit is not None and self.allocated > self.limit:
            for key in new:
                self._allocated -= self._storages.pop(key).size
            return added
        if self.allocated > self._peak:
            self._peak = self.allocated
        return 0

    def count(self, storage: UntypedStorage) -> int:
        """Bring the figure for one storage up to date, and return by how much it has grown."""
        key = id(storage)
        size = 0 if key in MOVED else storage.nbytes()
        self._forget_freed()  # One of them may have had this `id`.
        if (counted := self._storages.get(key)) is None:
            # The callback is not Python code, because an interrupt that lands in a callback is ignored.
            counted = _Counted(storage, self._freed.append)
            counted.key = key
            counted.size = 0
            self._storages[key] = counted
        added = size - counted.size
        counted.size = size
        self._allocated += added
        return added

    def _count_in(self, result: Any, new: list[int]) -> int:
        """Return the bytes that the tensors in `result` add. The ids of their storages go into `new`."""
        if type(result) is Tensor or type(result) is Parameter:
            try:
                if not result.is_cpu or result.layout is not torch.strided:
                    return 0
                storage = result.untyped_storage()
            except RuntimeError:  # Inside a torch.func transform.
                return 0
            if added := self.count(storage):
                new.append(id(storage))
            return added
        if isinstance(result, tuple | list):
            return sum(self._count_in(item, new) for item in result)
        return 0

    def _forget_freed(self) -> None:
        while self._freed:
            counted = self._freed.pop()
            if self._storages.get(getattr(counted, "key", 0)) is counted:
                self._allocated -= self._storages.pop(counted.key).size


class _Tracking(OperationMode):
    height = 0
    defers_to = "torchdebug."  # So that the conversion of a LazyFloat is counted.

    def __init__(self, meter: TrackingMeter) -> None:
        super().__init__()
        self.meter = weakref.proxy(meter)

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        meter = self.meter
        result = operator.function(*args, **kwargs)
        meter.operations += 1
        # Views count too, as `to` and `reshape` may copy. An in-place write cannot be taken back.
        if wanted := meter.admit(result, may_refuse=operator.name[-1] != "_"):
            del result  # The traceback would keep it.
            raise _over_limit(wanted, meter)
        return result


def _over_limit(wanted: int, meter: TrackingMeter) -> torch.OutOfMemoryError:
    limit = format_size(meter.limit or 0)
    in_use = format_size(meter.allocated)
    return torch.OutOfMemoryError(
        f"CPU out of memory. Tried to allocate {format_size(wanted).replace(' B', ' bytes')}. "
        f"The limit is {limit}, of which {in_use} is in use."
    )

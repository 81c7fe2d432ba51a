"""The peak of each step on a GPU, found without resetting the allocator's own, which is the user's to read.

Note [Peaks on a GPU]

The allocator keeps one high-water mark. A phase of a step, such as backward, gets its peak in the first of
these ways that applies:

- The mark has moved, so that is the peak.
- The phase was tracked: the allocator was read around each operator, which costs tens of microseconds. All
  that an operator allocates counts as held at once, which is too much only if it frees buffers as it goes.
- Memory is taken to have risen as it did in the measured phase that allocated as many bytes in all. So a step
  of a shape that has been measured gets the same figure again. For another shape the rise is interpolated,
  and is never taken to make a new peak for the run.

The mark caps the last two. If a phase that was far larger than any measured one may have been the run's peak,
that peak is only a lower bound.
"""

import weakref
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdebug._torch_private import unavailable
from torchdebug._torch_private.dispatch import WATCHING, OperationMode, put_at_bottom, take_out
from torchdebug._torch_private.operators import Operator
from torchdebug.memory.meter import CachingMeter
from torchdebug.reports.memory import Reading

_MOST_MEASUREMENTS = 64
# A phase that allocates this share more or less than any measured one is worth measuring.
_TOLERANCE = 0.05
_FAR_LARGER = 1.15


class _Counters(NamedTuple):
    allocated: int = 0
    reserved: int = 0
    mark: int = 0
    total: int = 0
    """The bytes of all allocations so far, freed or not."""


class DevicePeakMeter(CachingMeter):
    """A meter whose `peak` runs from its own `reset_peak`. See Note [Peaks on a GPU]."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.is_tracking = False
        self.has_guessed = False
        """Whether a phase since the last `start` was unlike any that had been measured."""
        self.operations = 0
        self._mode = _Tracking(self)
        self._latest = _Counters()
        self._phase_start = _Counters()
        self._phase_peak = 0
        self._highest_measured = 0
        self._unmeasured: dict[str, tuple[int, int]] = {}
        """For each kind: the largest estimated phase's bytes in all, and the most that it could hold."""
        self._is_phase_measured = False
        self._rises: dict[str, dict[int, int]] = defaultdict(dict)
        """For each kind of phase: by the bytes that it allocated in all, how far memory rose in it."""

    def is_peak_sampled(self) -> bool:
        for kind, (total, bound) in self._unmeasured.items():
            is_unlike_any = total > _FAR_LARGER * max(self._rises[kind], default=0)
            if is_unlike_any and bound > (1 + _TOLERANCE) * self._highest_measured:
                return True
        return False

    def start(self) -> None:
        if not (self.is_tracking or unavailable(WATCHING)):
            self.is_tracking = True
            self.has_guessed = False
            put_at_bottom(self._mode)

    def stop(self) -> None:
        if self.is_tracking:
            self.is_tracking = False
            take_out(self._mode)

    def read(self) -> Reading:
        now = self.counters()
        return Reading(now.allocated, now.reserved, self._peak)

    def reset_peak(self) -> None:
        self._begin_phase(self.counters())
        self._peak = self._latest.allocated

    def end_phase(self, kind: str, *, is_one_batch: bool) -> None:
        """The peak of a phase of many batches does not grow with the bytes that it allocates in all."""
        now = self.counters()
        start = self._phase_start
        if now.total > start.total:
            total = now.total - start.total if is_one_batch else 1
            rises = self._rises[kind]
            if self._is_phase_measured:
                rises[total] = self._phase_peak - start.allocated
                self._highest_measured = max(self._highest_measured, self._phase_peak)
                if len(rises) > _MOST_MEASUREMENTS:
                    del rises[next(iter(rises))]
            else:
                self._reach(self._estimate_peak(rises, total))
                bound = min(now.mark, start.allocated + total)
                self._unmeasured[kind] = max(self._unmeasured.get(kind, (0, 0)), (total, bound))
        self._begin_phase(now)

    def counters(self) -> _Counters:
        if not (statistics := self._backend.memory_stats_as_nested_dict(self._index)):
            return _Counters()
        allocated = statistics["allocated_bytes"]["all"]
        reserved = statistics["reserved_bytes"]["all"]
        now = _Counters(allocated["current"], reserved["current"], allocated["peak"], allocated["allocated"])
        has_moved = now.mark != self._latest.mark  # It falls when the user resets it.
        self._latest = now
        self._is_phase_measured |= has_moved
        self._reach(now.mark if has_moved else now.allocated)
        return now

    def count_operator(self, before: _Counters) -> None:
        allocated_in_it = self.counters().total - before.total
        self._reach(before.allocated + allocated_in_it)
        self._is_phase_measured = True
        self.operations += 1

    def _reach(self, level: int) -> None:
        self._phase_peak = max(self._phase_peak, min(level, self._latest.mark))
        self._peak = max(self._peak, self._phase_peak)

    def _begin_phase(self, now: _Counters) -> None:
        self._phase_start = now
        self._phase_peak = now.allocated
        self._is_phase_measured = False

    def _estimate_peak(self, rises: dict[int, int], total: int) -> int:
        if total in rises:
            return self._phase_start.allocated + rises[total]
        totals = sorted(rises)
        self.has_guessed |= all(abs(measured - total) > _TOLERANCE * total for measured in totals)
        rise = np.interp(total, [0, *totals], [0, *(rises[measured] for measured in totals)])
        return min(self._phase_start.allocated + int(rise), self._highest_measured)


class _Tracking(OperationMode):
    height = 0

    def __init__(self, meter: DevicePeakMeter) -> None:
        super().__init__()
        self._meter = weakref.proxy(meter)

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.is_view:
            return operator.function(*args, **kwargs)
        before = self._meter.counters()
        try:
            return operator.function(*args, **kwargs)
        finally:
            self._meter.count_operator(before)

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
from typing import Any

import numpy as np
import torch

from torchdebug._torch_private import unavailable
from torchdebug._torch_private.dispatch import WATCHING, OperationMode
from torchdebug._torch_private.operators import Operator
from torchdebug.memory.meter import CachingMeter, Counters
from torchdebug.reports.memory import Reading

_MOST_MEASUREMENTS = 64
# A phase that allocates this share more or less than any measured one is worth measuring.
_TOLERANCE = 0.05
_FAR_LARGER = 1.15


class DevicePeakMeter(CachingMeter):
    """A meter whose `peak` runs from its own `reset_peak`. See Note [Peaks on a GPU]."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.has_guessed = False
        """Whether a phase since the last `start` was unlike any that had been measured."""
        self.operations = 0
        self._mode = _Tracking(self)
        self._latest = Counters()
        self._phase_start = Counters()
        self._phase_peak = 0
        self._highest_measured = 0
        self._unmeasured: dict[str, tuple[int, int]] = {}
        """For each kind of phase, the largest one that was estimated: its total, and a bound on its peak."""
        self._is_phase_measured = False
        self._rises: dict[str, dict[int, int]] = defaultdict(dict)
        """For each kind of phase: maps the total bytes that one allocated to how far memory rose in it."""

    @property
    def is_tracking(self) -> bool:
        return self._mode.is_active

    def is_peak_sampled(self) -> bool:
        for kind, (total, bound) in self._unmeasured.items():
            is_unlike_any = total > _FAR_LARGER * max(self._rises[kind], default=0)
            if is_unlike_any and bound > (1 + _TOLERANCE) * self._highest_measured:
                return True
        return False

    def start(self) -> None:
        if not (self.is_tracking or unavailable(WATCHING)):
            self.has_guessed = False
            self._mode.start()

    def stop(self) -> None:
        self._mode.stop()

    def skip_to_now(self) -> None:
        self._latest = super().counters()

    def read(self) -> Reading:
        now = self.counters()
        return Reading(now.allocated, now.reserved, self._peak)

    def reset_peak(self) -> None:
        self._begin_phase(self.counters())
        self._peak = self._latest.allocated

    def end_phase(self, kind: str, *, is_one_batch: bool) -> None:
        """Record the phase's rise if it was measured, and otherwise estimate its peak."""
        now = self.counters()
        start = self._phase_start
        if now.total > start.total:
            # The peak of a phase of many batches does not grow with its total, so all share one key.
            total = now.total - start.total if is_one_batch else 1
            rises = self._rises[kind]
            if self._is_phase_measured:
                rises[total] = self._phase_peak - start.allocated
                self._highest_measured = max(self._highest_measured, self._phase_peak)
                if len(rises) > _MOST_MEASUREMENTS:
                    del rises[next(iter(rises))]
            else:
                self._reach(self._estimate_peak(rises, total))
                bound = min(now.peak, start.allocated + total)
                self._unmeasured[kind] = max(self._unmeasured.get(kind, (0, 0)), (total, bound))
        self._begin_phase(now)

    def counters(self) -> Counters:
        """Read the allocator, and count what it says towards the phase's peak."""
        now = super().counters()
        if now.peak != self._latest.peak:  # It can also fall, when the user resets it.
            self._is_phase_measured = True
            level = now.peak
        else:
            level = now.allocated
        self._latest = now
        self._reach(level)
        return now

    def count_operator(self, before: Counters) -> None:
        allocated_in_it = self.counters().total - before.total
        self._reach(before.allocated + allocated_in_it)
        self._is_phase_measured = True
        self.operations += 1

    def _reach(self, level: int) -> None:
        self._phase_peak = max(self._phase_peak, min(level, self._latest.peak))
        self._peak = max(self._peak, self._phase_peak)

    def _begin_phase(self, now: Counters) -> None:
        self._phase_start = now
        self._phase_peak = now.allocated
        self._is_phase_measured = False

    def _estimate_peak(self, rises: dict[int, int], total: int) -> int:
        if total in rises:
            return self._phase_start.allocated + rises[total]
        totals = sorted(rises)
        self.has_guessed |= all(abs(measured - total) > _TOLERANCE * total for measured in totals)
        known_rises = [rises[measured] for measured in totals]
        rise = np.interp(total, [0, *totals], [0, *known_rises])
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

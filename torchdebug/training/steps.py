"""Counting steps and their phases, and keeping a history of bounded size."""

import time
from typing import NamedTuple

from torchdebug.reports.run import PhaseRecord, StepRecord
from torchdebug.reports.run_context import BETWEEN_STEPS
from torchdebug.training.monitor import Monitor

FORWARD, BACKWARD, UPDATE = "forward", "backward", "update"
REST, BETWEEN = "the rest of the step", BETWEEN_STEPS

MOST_RECORDS = 10_000


class Mark(NamedTuple):
    steps: int
    has_backward: bool
    peak: int
    highest: int
    phases: tuple[PhaseRecord, ...]


class Steps:
    def __init__(self, monitor: Monitor, *, measures_all: bool) -> None:
        self.count = 0
        self.phase = BETWEEN
        self.is_open = self.has_backward = self.is_complete = False
        self.history: list[StepRecord] = []
        self.phases: tuple[PhaseRecord, ...] = ()
        """Of the step with the highest peak, which is the one that the report explains."""
        self._monitor, self._measures_all = monitor, measures_all
        self._started = 0.0
        self._phases: dict[str, PhaseRecord] = {}
        self._peak = self._highest = 0
        self._steps_per_record = 1

    def open(self) -> None:
        if self.count:
            self._monitor.read()  # What ran since the last step counts towards the run's peak.
        self.is_open = True
        self._restart()

    def enter(self, phase: str) -> None:
        if phase != self.phase:
            self._end_phase()
            self.phase = phase

    def close(self, *, keep_measuring: bool) -> StepRecord:
        self.enter(BETWEEN)
        reading, is_exact = self._monitor.read(), self._monitor.is_exact
        seconds = time.perf_counter() - self._started
        self.count += 1
        self.is_open = self.has_backward = self.is_complete = False
        allocated, peak = (reading.allocated, reading.peak) if is_exact else (None, None)
        record = StepRecord(self.count, 1, seconds, allocated, reading.reserved, peak)
        self._remember(record)
        if is_exact and reading.peak >= self._highest:
            self._highest = reading.peak
            self.phases = tuple(
                self._phases[name] for name in (FORWARD, BACKWARD, UPDATE) if name in self._phases
            )
        self._monitor.end_step(seconds, keep_measuring=keep_measuring or self._measures_all)
        return record

    def mark(self) -> Mark:
        return Mark(self.count, self.has_backward, self._monitor.peak, self._highest, self.phases)

    def rewind(self, mark: Mark) -> None:
        """The failed attempt leaves no trace, not even in the peak."""
        if self.count > mark.steps:
            self._monitor.peak = min(self._monitor.peak, mark.peak)
            self._highest, self.phases = mark.highest, mark.phases
        self.count, self.has_backward = mark.steps, mark.has_backward
        while self.history and self.history[-1].step > self.count:
            self.history.pop()
        self.phase, self.is_complete, self.is_open = BETWEEN, False, True
        self._restart(exactly=True)

    def _restart(self, *, exactly: bool = False) -> None:
        self._monitor.begin_step(exactly=exactly or self._measures_all)
        self._phases, self._peak, self._started = {}, 0, time.perf_counter()

    def _end_phase(self) -> None:
        # The peak is not reset for each phase: users read it too, and should get at least the whole step's.
        if self.phase in (FORWARD, BACKWARD, UPDATE) and self._monitor.is_exact:
            reading, earlier = self._monitor.meter.read(), self._phases.get(self.phase)
            peak = reading.peak if reading.peak > self._peak else earlier.peak if earlier else None
            self._phases[self.phase] = PhaseRecord(self.phase, reading.allocated, peak)
            self._peak = reading.peak

    def _remember(self, record: StepRecord) -> None:
        if self.history and self.history[-1].steps < self._steps_per_record:
            record = _merged(self.history.pop(), record)
        elif len(self.history) == MOST_RECORDS:
            self.history = [
                _merged(*pair) for pair in zip(self.history[::2], self.history[1::2], strict=True)
            ]
            self._steps_per_record *= 2
        self.history.append(record)


def _merged(early: StepRecord, late: StepRecord) -> StepRecord:
    def most(one: int | None, other: int | None) -> int | None:
        return other if one is None else one if other is None else max(one, other)

    return StepRecord(
        late.step,
        early.steps + late.steps,
        early.seconds + late.seconds,
        most(early.allocated, late.allocated),
        max(early.reserved, late.reserved),
        most(early.peak, late.peak),
    )

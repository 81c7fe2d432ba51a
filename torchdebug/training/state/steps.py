"""Counting steps, and following each through its phases."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from torch.optim import Optimizer

from torchdebug.reports.error import BETWEEN_STEPS
from torchdebug.reports.run import Evaluation, PhaseRecord, StepRecord
from torchdebug.reports.timeline import EVALUATION
from torchdebug.training.events import Subscribers
from torchdebug.training.options import Options
from torchdebug.training.state.clock import NOT_TIMED, OTHER, Clock
from torchdebug.training.state.history import History
from torchdebug.training.state.models import Models
from torchdebug.training.state.monitor import Monitor

FORWARD = "forward"
BACKWARD = "backward"
UPDATE = "update"
REST = "the rest of the step"
BETWEEN = BETWEEN_STEPS

_MEASURED = FORWARD, BACKWARD, UPDATE
_MOST_EVALUATIONS = 400
# The first steps are slow, as torch warms up and we look at them closely.
_STEPS_NOT_TIMED = 2


class Stop(BaseException):
    """`--max-steps` has been reached. Not an Exception, so that it gets past the user's own handlers."""


class Mark(NamedTuple):
    """The counts and peaks at some moment, which `Steps.rewind` can go back to."""

    steps: int
    backwards: int
    has_backward: bool
    peak: int
    highest: int
    phases: tuple[PhaseRecord, ...]


@dataclass
class Update:
    """A call of `optimizer.step` that has not returned."""

    optimizer: Optimizer
    is_writing: bool = False
    """Whether the weights may have changed already."""
    in_closure: bool = False


class Steps:
    """Owns the count of steps and the phase, and keeps their history.

    A step opens with the first training call or backward. It is complete after an update, or after backward
    where there is no optimizer. It ends only when the next thing begins, as optimizers may share a backward.
    """

    def __init__(self, options: Options, monitor: Monitor, models: Models, subscribers: Subscribers) -> None:
        self.count = 0
        self.backwards = 0
        """Counts those that have accumulated gradients. Like `count`, it goes back with a rollback."""
        self.phase = BETWEEN
        self.is_open = False
        self.has_backward = False
        self.is_complete = False
        self.is_stopped = False
        self.update: Update | None = None
        self.activity = 0
        """Counts training calls, backwards and updates."""
        self.is_in_unit = False
        """Inside the body of a loop that calls backward, which is one step however many updates it makes."""
        self.is_around_loop = False
        """In the code around such a loop, where a call of the model is not a step's forward."""
        self.before_first_step: Callable[[], object] | None = None
        self.clock = Clock()
        self.evaluations: list[Evaluation] = []
        self.history = History()
        self.phases: tuple[PhaseRecord, ...] = ()
        """The phases of the step with the highest peak, which is the one that the report explains."""
        self._monitor = monitor
        self._models = models
        self._subscribers = subscribers
        self._max_steps = options.max_steps
        self._measures_all = options.log
        self._run_started = self._started = time.perf_counter()
        self._stopped_at: float | None = None
        self._phases: dict[str, PhaseRecord] = {}
        self._peak = 0
        self._highest = 0
        self._before_evaluation = 0
        self._is_evaluating = False

    @property
    def seconds(self) -> float:
        """The time since `start_clock`, less that which was `not_timed`."""
        now = self._stopped_at or time.perf_counter()
        return now - self._run_started

    @property
    def writing(self) -> Optimizer | None:
        """The optimizer that may be writing to the weights."""
        return self.update.optimizer if self.update is not None and self.update.is_writing else None

    def start_clock(self) -> None:
        self._run_started = time.perf_counter()

    @contextmanager
    def not_timed(self) -> Iterator[None]:
        """Leave the block out of the time of the run, of the step and of its phase."""
        label = self.clock.label
        self.clock.switch(NOT_TIMED)
        self._stopped_at = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - self._stopped_at
            self._stopped_at = None
            self._run_started += seconds
            self._started += seconds
            self.clock.switch(label)

    def begin(self) -> None:
        """Training is about to go on. End the last step if it is complete, and make sure that one is open."""
        if self.before_first_step is not None:
            action = self.before_first_step
            self.before_first_step = None
            action()
        self.abandon_update()
        if not self.is_in_unit:
            self.end_if_complete()
            self.stop_if_done()
        self.open()

    def open(self) -> None:
        """Start a step, unless one is under way."""
        if not self.is_open:
            self.end_evaluation()
            if self.count and self._monitor.is_exact:
                self._monitor.read()  # What ran since the last step counts towards the run's peak.
            self.is_open = True
            self._restart()

    def evaluate(self, *, is_certain: bool) -> None:
        """The model is called without gradients. That is evaluation, unless a step is under way."""
        if not self._is_evaluating:
            if is_certain or not self.is_in_unit:  # A GAN makes its next fakes between two updates.
                self.end_if_complete()
            if not self.is_open:
                # What precedes the first step, such as loading the model, is no part of the run's peak.
                reading = self._monitor.read() if self.count else self._monitor.meter.read()
                self._is_evaluating = True
                self._before_evaluation = reading.allocated
                self._monitor.meter.reset_peak()
        if self._is_evaluating:
            self.enter(EVALUATION)

    def end_evaluation(self) -> None:
        if self._is_evaluating:
            self._is_evaluating = False
            self._monitor.end_phase(EVALUATION)
            reading = self._monitor.read()
            # Otherwise the CPU was not being measured.
            if reading.peak > max(self._before_evaluation, reading.allocated):
                self.evaluations.append(Evaluation(self.count, reading.peak))
            if len(self.evaluations) > _MOST_EVALUATIONS:
                pairs = zip(self.evaluations[::2], self.evaluations[1::2], strict=False)
                self.evaluations = [max(pair, key=lambda each: each.peak) for pair in pairs]

    def forget_evaluations(self) -> None:
        """Drop the evaluations so far, which were measured on a device that is no longer watched."""
        self._is_evaluating = False
        self.evaluations = []

    def abandon_update(self) -> None:
        """Report an update that began and never ended, even if the user's own handler swallowed the error."""
        update = self.update
        if update is not None and update.is_writing and not update.in_closure:
            self.update = None
            for actor in self._subscribers.actors:
                actor.update_abandoned(update.optimizer)

    def backward_ended(self) -> None:
        """A backward has accumulated its gradients."""
        self.has_backward = True
        self.backwards += 1

    def update_ended(self) -> None:
        """An optimizer has stepped, or a GradScaler has skipped its step. Either completes the step."""
        self.is_complete = self.is_open

    def end_if_complete(self) -> None:
        if self.writing is not None:
            return
        if self.is_complete or (self.has_backward and not self._models.has_optimizer()):
            self.end()

    def stop_if_done(self) -> None:
        """Raise `Stop` if `--max-steps` has been reached."""
        if self._max_steps is not None and self.count >= self._max_steps:
            self.is_stopped = True
            raise Stop

    def enter(self, phase: str) -> None:
        """Move on to `phase`, and record the memory of the one that it ends."""
        if phase != self.phase:
            self._end_phase()
            self.phase = phase
            self.clock.switch(OTHER if phase in (REST, BETWEEN) else phase)

    def end(self) -> None:
        """Close the step, record it, and tell the subscribers."""
        self.enter(BETWEEN)
        reading = self._monitor.read()
        seconds = time.perf_counter() - self._started
        self.count += 1
        self.clock.add_up()
        if self.count == _STEPS_NOT_TIMED:
            self.clock.start(self._monitor.meter.device)
        self.is_open = False
        self.has_backward = False
        self.is_complete = False
        if self._monitor.is_exact:
            record = StepRecord(self.count, 1, seconds, reading.allocated, reading.reserved, reading.peak)
            self._keep_phases_if_highest(reading.peak)
        else:
            record = StepRecord(self.count, 1, seconds, None, reading.reserved, None)
        self.history.add(record)
        self._monitor.end_step(seconds, keep_measuring=self._measures_all)
        for each in self._subscribers:
            each.step_ended(record)

    def mark(self) -> Mark:
        return Mark(
            self.count, self.backwards, self.has_backward, self._monitor.peak, self._highest, self.phases
        )

    def rewind(self, mark: Mark) -> None:
        """Go back to `mark`, with a step open. The failed attempt leaves no trace, not even in the peak."""
        if self.count > mark.steps:
            self._monitor.peak = min(self._monitor.peak, mark.peak)
            self._highest = mark.highest
            self.phases = mark.phases
        self.count = mark.steps
        self.backwards = mark.backwards
        self.has_backward = mark.has_backward
        self.history.forget_after(self.count)
        self.phase = BETWEEN
        self.is_complete = False
        self.is_open = True
        self.update = None
        self._is_evaluating = False
        self.evaluations = [each for each in self.evaluations if each.step <= self.count]
        self._restart(exactly=True)
        for each in self._subscribers:
            each.rewound()

    def _restart(self, *, exactly: bool = False) -> None:
        self._monitor.begin_step(exactly=exactly or self._measures_all)
        self._phases = {}
        self._peak = 0
        self._started = time.perf_counter()

    def _keep_phases_if_highest(self, peak: int) -> None:
        if peak >= self._highest:
            self._highest = peak
            self.phases = tuple(self._phases[name] for name in _MEASURED if name in self._phases)

    def _end_phase(self) -> None:
        self._monitor.end_phase(self.phase)
        if self.phase not in _MEASURED or not self._monitor.is_exact:
            return
        # The meter keeps one peak for the whole step, so a phase's own is known only if it raised that.
        reading = self._monitor.meter.read()
        if reading.peak > self._peak:
            peak: int | None = reading.peak
        else:
            earlier = self._phases.get(self.phase)
            peak = None if earlier is None else earlier.peak
        self._phases[self.phase] = PhaseRecord(self.phase, reading.allocated, peak)
        self._peak = reading.peak

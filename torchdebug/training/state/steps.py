"""Counting steps and their phases, and keeping a history of bounded size."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch.optim import Optimizer

from torchdebug.reports.error import BETWEEN_STEPS
from torchdebug.reports.run import Evaluation, PhaseRecord, StepRecord
from torchdebug.reports.timeline import EVALUATION
from torchdebug.training.events import Subscribers
from torchdebug.training.options import Options
from torchdebug.training.state.clock import NOT_TIMED, OTHER, Clock
from torchdebug.training.state.models import Models
from torchdebug.training.state.monitor import Monitor

FORWARD = "forward"
BACKWARD = "backward"
UPDATE = "update"
REST = "the rest of the step"
BETWEEN = BETWEEN_STEPS

MOST_RECORDS = 10_000
_MOST_EVALUATIONS = 400
# The first steps are slow, as torch warms up and we look at them closely.
_STEPS_NOT_TIMED = 2


class Stop(BaseException):
    """`--max-steps` has been reached. Not an Exception, so that it gets past the user's own handlers."""


class Mark(NamedTuple):
    """What `Steps.rewind` goes back to."""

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
        self.history: list[StepRecord] = []
        self.phases: tuple[PhaseRecord, ...] = ()
        """Of the step with the highest peak, which is the one that the report explains."""
        self._monitor = monitor
        self._models = models
        self._subscribers = subscribers
        self._most = options.max_steps
        self._measures_all = options.log
        self._run_started = self._started = time.perf_counter()
        self._stopped_at: float | None = None
        self._phases: dict[str, PhaseRecord] = {}
        self._peak = 0
        self._highest = 0
        self._before_evaluation = 0
        self._is_evaluating = False
        self._steps_per_record = 1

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
                self._is_evaluating, self._before_evaluation = True, reading.allocated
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
        """They were measured on a device that is no longer watched."""
        self._is_evaluating = False
        self.evaluations = []

    def abandon_update(self) -> None:
        """Report an update that began and never ended, even if the user's own handler swallowed the error."""
        if (update := self.update) is not None and update.is_writing and not update.in_closure:
            self.update = None
            for actor in self._subscribers.actors:
                actor.update_abandoned(update.optimizer)

    def end_if_complete(self) -> None:
        if self.writing is None and (
            self.is_complete or (self.has_backward and not self._models.has_optimizer())
        ):
            self.end()

    def stop_if_done(self) -> None:
        if self._most is not None and self.count >= self._most:
            self.is_stopped = True
            raise Stop

    def enter(self, phase: str) -> None:
        if phase != self.phase:
            self._end_phase()
            self.phase = phase
            self.clock.switch(OTHER if phase in (REST, BETWEEN) else phase)

    def end(self) -> None:
        self.enter(BETWEEN)
        reading = self._monitor.read()
        is_exact = self._monitor.is_exact
        seconds = time.perf_counter() - self._started
        self.count += 1
        self.clock.add_up()
        if self.count == _STEPS_NOT_TIMED:
            self.clock.start(self._monitor.meter.device)
        self.is_open = False
        self.has_backward = False
        self.is_complete = False
        allocated, peak = (reading.allocated, reading.peak) if is_exact else (None, None)
        record = StepRecord(self.count, 1, seconds, allocated, reading.reserved, peak)
        self._remember(record)
        if is_exact and reading.peak >= self._highest:
            self._highest = reading.peak
            self.phases = tuple(
                self._phases[name] for name in (FORWARD, BACKWARD, UPDATE) if name in self._phases
            )
        self._monitor.end_step(seconds, keep_measuring=self._measures_all)
        for each in self._subscribers:
            each.step_ended(record)

    def annotate(self, step: int, loss: float | None, lr: float | None, grad_norm: float | None) -> None:
        """Add to the record of a step that has ended. An accelerator delivers these figures late."""
        index = bisect_left(self.history, step, key=lambda record: record.step)
        if index < len(self.history) and self.history[index].step == step:
            self.history[index] = replace(self.history[index], loss=loss, lr=lr, grad_norm=grad_norm)

    def mark(self) -> Mark:
        return Mark(
            self.count, self.backwards, self.has_backward, self._monitor.peak, self._highest, self.phases
        )

    def rewind(self, mark: Mark) -> None:
        """The failed attempt leaves no trace, not even in the peak."""
        if self.count > mark.steps:
            self._monitor.peak = min(self._monitor.peak, mark.peak)
            self._highest, self.phases = mark.highest, mark.phases
        self.count, self.backwards, self.has_backward = mark.steps, mark.backwards, mark.has_backward
        while self.history and self.history[-1].step > self.count:
            self.history.pop()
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
        self._phases, self._peak, self._started = {}, 0, time.perf_counter()

    def _end_phase(self) -> None:
        self._monitor.end_phase(self.phase)
        if self.phase in (FORWARD, BACKWARD, UPDATE) and self._monitor.is_exact:
            reading = self._monitor.meter.read()
            earlier = self._phases.get(self.phase)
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
        late.loss,
        late.lr,
        late.grad_norm,
    )

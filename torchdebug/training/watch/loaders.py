"""Finds epochs inside a function or a trainer: each is a pass over the DataLoader that feeds the training."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torchdebug._torch_private.training import (
    Backward,
    batch_size_of,
    batches_yielded,
    dataset_of,
    length_of,
    watching_batches,
)
from torchdebug.reports.timeline import DATA, EVALUATION
from torchdebug.training.events import Actor, Around, Call
from torchdebug.training.state import RunState


@dataclass(eq=False)
class _Pass:
    """One iteration over a DataLoader."""

    dataset: int
    """The id of its data set."""
    length: int | None
    batch_size: int | None
    drawn: int = 0
    first_step: int | None = None
    """The count of steps when its first batch reached backward."""
    is_counted: bool = False
    is_evaluated: bool = False
    """Whether a batch of it was followed by a call of the model in eval mode, or without gradients."""

    @property
    def is_midway(self) -> bool:
        return self.length is not None and self.drawn < self.length

    @property
    def is_over(self) -> bool:
        return self.is_counted or (self.length is not None and self.drawn > self.length)


class LoaderPasses(Actor):
    """Follows the passes over DataLoaders. The training pass gives batches between one backward and the next.

    Trainers fetch ahead, stop early and validate in between. So an epoch ends only when the next pass begins.
    """

    def __init__(self, state: RunState) -> None:
        self.is_wanted = True
        """False once the user marks epochs."""
        self.draws = 0
        self._state = state
        self._thread: int | None = threading.get_ident()
        self._passes: WeakKeyDictionary[Any, _Pass] = WeakKeyDictionary()
        self._drawn: dict[_Pass, None] = {}
        """The passes that have given batches since the last backward."""
        self._training: _Pass | None = None

    @property
    def is_midway(self) -> bool:
        """Whether the training loader is known to have batches left in this pass."""
        return self._training is not None and self._training.is_midway

    @property
    def batch_size(self) -> int | None:
        return None if self._training is None else self._training.batch_size

    def has_drawn_from(self, iterator: object) -> bool:
        return iterator in self._passes

    def around_run(self) -> Around:
        return watching_batches(self._around_batch)

    def around_call(self, call: Call) -> None:
        is_evaluation = not (call.is_training and call.module.training)
        if is_evaluation and self._drawn and self._state.models.has_trained(call.module):
            next(reversed(self._drawn)).is_evaluated = True

    def before_backward(self, backward: Backward) -> None:
        current = self._training
        drawn = self._drawn
        self._drawn = {}
        others = [each for each in drawn if each is not current]
        if current in drawn:  # It goes on after an evaluation.
            others = [each for each in others if not each.is_evaluated]
        if others and (current not in drawn or current.is_over):
            self._end_pass()
            # Of several, one that has reached its end has most likely been validating.
            dataset = None if current is None else current.dataset
            self._training = max(
                others, key=lambda each: (not each.is_evaluated, each.dataset == dataset, each.is_midway)
            )
            self._training.first_step = self._state.steps.count

    def epoch_ended(self, number: int) -> None:
        if self._training is not None:
            self._training.is_counted = True

    def forked(self) -> None:
        self._thread = None

    def run_ended(self, error: BaseException | None) -> None:
        if error is None and not self._state.steps.is_stopped:
            self._end_pass()

    @contextmanager
    def _around_batch(self, iterator: Any) -> Iterator[None]:
        if threading.get_ident() != self._thread:
            yield
            return
        self._count_batch(iterator)
        clock = self._state.steps.clock
        label = clock.label
        if label != EVALUATION or self._feeds_training(iterator):
            clock.switch(DATA)
        try:
            yield
        finally:
            clock.switch(label)

    def _count_batch(self, iterator: Any) -> None:
        if not batches_yielded(iterator) or iterator not in self._passes:
            begun = _Pass(id(dataset_of(iterator)), length_of(iterator), batch_size_of(iterator))
            self._passes[iterator] = begun
            # Midway, the new pass may be an evaluation on the training set. The next backward will tell.
            if self._feeds_training(iterator) and not self.is_midway:
                self._end_pass()
        self._passes[iterator].drawn = (batches_yielded(iterator) or 0) + 1
        self._drawn[self._passes[iterator]] = None
        self.draws += 1

    def _feeds_training(self, iterator: Any) -> bool:
        return self._training is not None and self._training.dataset == self._passes[iterator].dataset

    def _end_pass(self) -> None:
        """Count the training pass as an epoch, if it was one."""
        current = self._training
        if not self.is_wanted or current is None or current.first_step is None or current.is_counted:
            return
        steps = self._state.steps
        steps_made = steps.count - current.first_step
        if steps.is_complete:
            steps_made += 1
        # A pass that was left after one step, as by `next(iter(loader))`, is no epoch.
        least = 2 if self.is_midway or current.length is None else 1
        if steps_made >= least:
            self._state.epochs.end()

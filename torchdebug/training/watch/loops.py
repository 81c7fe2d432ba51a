"""Follows the loops that the user wrote: which is the training step, where epochs end, and `--max-steps`.

A whole cell, and a function given to `run.step`, count as loop bodies too. `loaders.py` finds the epochs of
loops that are hidden inside a call.
"""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto

from torch.optim import Optimizer

from torchdebug._torch_private.training import Backward
from torchdebug.training.events import Actor, Call
from torchdebug.training.state import RunState
from torchdebug.training.state.clock import NEXT_ITEM, OTHER
from torchdebug.training.state.steps import BETWEEN, FORWARD
from torchdebug.training.watch.loaders import LoaderPasses

# A loop that has not trained for this many iterations is left alone, until something trains.
_MOST_IDLE_ITERATIONS = 3


class Role(Enum):
    """What the source code says about a loop."""

    STEP = auto()
    """The innermost loop that calls backward."""
    EPOCH = auto()
    """Directly around such a loop."""
    OUTER = auto()
    """Further out."""
    UNKNOWN = auto()
    """No backward is in sight. It is a step or an epoch if training turns out to happen in it."""


@dataclass(eq=False)
class Loop:
    """A loop, and what its iterations have shown so far."""

    role: Role
    is_whole_cell: bool = False
    is_function: bool = False
    most_backwards: int = 0
    """The largest number of backward calls that one iteration makes."""
    has_trained: bool = False
    is_epoch: bool | None = None
    """Whether the last iteration that trained was an epoch. None before the first."""
    has_inner_training: bool = False
    """Whether a loop inside it trained in that iteration."""
    idle_iterations: int = 0
    activity_seen: int = 0
    """`Steps.activity` when its last iteration began."""


class Iteration:
    """One pass through the body of a loop, and what has happened in it."""

    def __init__(self, loop: Loop, state: RunState, loaders: LoaderPasses) -> None:
        self.loop = loop
        self.steps_before = state.steps.count
        self.epochs_before = state.epochs.count
        self._loaders = loaders
        self._draws_before = loaders.draws
        self.has_forward = False
        self.start_over()

    def start_over(self) -> None:
        self.updates: Counter[int] = Counter()
        """The number of updates, by the id of the optimizer."""
        self.backwards = 0
        self.has_inner_training = False
        self.has_inner_update = False
        self.has_ended_steps = False

    @property
    def is_step(self) -> bool:
        """Whether this is a training step, as far as is known yet."""
        if self.loop.role is Role.UNKNOWN:
            return bool(self.has_forward or self.backwards or self.updates or self.loop.has_trained)
        return self.loop.role is Role.STEP

    @property
    def has_drawn_batch(self) -> bool:
        """Whether a DataLoader has given a batch since it began."""
        return self._loaders.draws != self._draws_before

    @property
    def spans_steps(self) -> bool:
        """Whether it holds whole steps, as an epoch does."""
        return self.loop.role is Role.EPOCH or (self.loop.role is Role.UNKNOWN and self.has_ended_steps)


class Loops(Actor):
    """Owns the stack of iterations. Each has a `begin`, an `enter`, a `leave` and, on success, a `finish`.

    One that is run again is entered and left once for each attempt.
    """

    def __init__(self, state: RunState, loaders: LoaderPasses) -> None:
        self._state = state
        self._steps = state.steps
        self._loaders = loaders
        self._stack: list[Iteration] = []
        self._fetching: Loop | None = None
        """The training loop that has finished an iteration, and is asking for its next item."""

    def begin(self, loop: Loop) -> Iteration | None:
        """Return None if the loop seems to have nothing to do with training, and need not be followed."""
        self._end_fetch(has_item=loop is self._fetching)
        if loop.role is Role.UNKNOWN and not loop.has_trained:
            is_idle = loop.activity_seen == self._steps.activity
            loop.activity_seen = self._steps.activity
            loop.idle_iterations = loop.idle_iterations + 1 if is_idle else 0
            if loop.idle_iterations > _MOST_IDLE_ITERATIONS:
                return None
        self._steps.end_if_complete()
        if loop.role is Role.STEP or loop.is_function:
            self._steps.begin()
        return Iteration(loop, self._state, self._loaders)

    def enter(self, iteration: Iteration) -> None:
        self._stack.append(iteration)
        self._tell_steps_the_place()
        if iteration.loop.role is Role.STEP or iteration.loop.is_function:
            self._steps.enter(FORWARD)

    def leave(self) -> None:
        iteration = self._stack.pop()
        self._tell_steps_the_place()
        iteration.has_ended_steps = self._steps.count > iteration.steps_before

    def finish(self, iteration: Iteration) -> None:
        """End the step or the epoch that the iteration was. Raises `Stop` at `--max-steps`."""
        self._end_fetch(has_item=False)
        steps = self._steps
        loop = iteration.loop
        has_trained = bool(iteration.backwards or iteration.updates or iteration.has_inner_training)
        if has_trained or loop.role is Role.STEP:
            steps.end_if_complete()
            if not steps.is_open:
                steps.enter(BETWEEN)
        if not has_trained:
            return
        loop.has_trained = True
        loop.most_backwards = max(loop.most_backwards, iteration.backwards)
        loop.has_inner_training = iteration.has_inner_training
        loop.is_epoch = self._is_epoch(iteration)
        if self._stack:
            self._stack[-1].has_inner_training = True
            if iteration.updates:
                self._stack[-1].has_inner_update = True
        if loop.is_epoch and self._state.epochs.count == iteration.epochs_before:
            self._state.epochs.end()
        elif not (loop.is_function or iteration.has_inner_training):
            self._fetching = loop
            steps.clock.switch(NEXT_ITEM)
        if not loop.is_function:  # The caller of a function is owed its result first.
            steps.stop_if_done()

    def around_call(self, call: Call) -> None:
        if call.is_training:
            for iteration in self._stack:
                iteration.has_forward = True

    def after_backward(self, backward: Backward) -> None:
        if self._stack:
            self._stack[-1].backwards += 1

    def update_started(self, optimizer: Optimizer) -> None:
        for iteration in self._stack:
            iteration.updates[id(optimizer)] += 1

    def _end_fetch(self, *, has_item: bool) -> None:
        """A loop that gets no item has ended, so the time since went to the code after it."""
        self._fetching = None
        clock = self._steps.clock
        if has_item:
            clock.item_arrived()
        elif clock.label == NEXT_ITEM:
            clock.switch(OTHER)

    def _is_epoch(self, iteration: Iteration) -> bool:
        """An epoch makes several steps, or has a loop that does. A loop that only accumulates makes none."""
        if iteration.loop.role is Role.STEP:
            return False
        if self._loaders.is_midway and not iteration.has_drawn_batch:
            return False  # A loop within one batch, such as a critic's.
        if iteration.has_inner_update:
            return True
        if iteration.has_inner_training and not self._state.models.has_optimizer():
            return True
        return max(iteration.updates.values(), default=0) > 1

    def _tell_steps_the_place(self) -> None:
        roles = [iteration.loop.role for iteration in self._stack]
        self._steps.is_in_unit = Role.STEP in roles
        self._steps.is_around_loop = bool(roles) and roles[-1] in (Role.EPOCH, Role.OUTER)

"""Keeps an optimizer from running out of memory half-way through an update, which nothing could undo."""

from collections.abc import Callable
from traceback import walk_tb
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim import Optimizer

from torchdebug._torch_private.optimizer_frames import group_in
from torchdebug.memory.meter import Meter
from torchdebug.reports.decision import Condition, Decision
from torchdebug.training.events import Subscriber
from torchdebug.training.optimizer import memory
from torchdebug.training.state import RunState
from torchdebug.training.state.models import parameters_of
from torchdebug.training.state.steps import UPDATE

# No known optimizer takes more than this many times its parameters.
_MOST_COPIES = 6
_HALF_APPLIED = (
    "The optimizer's update of step {} failed half-way: some weights and optimizer state may have changed, "
    "and others not. Restore them from a checkpoint; --snapshot step keeps a copy to go back to."
)


class UpdateGuard(Subscriber):
    """Before an update that may not fit, tries its allocations, and then updates one parameter at a time."""

    def __init__(self, state: RunState, rank: Callable[[], int | None]) -> None:
        self._state, self._monitor, self._rank = state, state.monitor, rank
        self._regrouped: tuple[Optimizer, list[dict[str, Any]]] | None = None
        self._was_fresh = False
        self._sizes: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._one_at_a_time: WeakSet[Optimizer] = WeakSet()

    def before_update(self, optimizer: Optimizer) -> None:
        if self._state.options.retries and memory.is_known(optimizer):
            for meter in (self._monitor.meter, *self._monitor.further):
                if self._may_be_short(optimizer, meter):
                    self._make_room(optimizer, meter)

    def update_started(self, optimizer: Optimizer) -> None:
        self._was_fresh = not optimizer.state
        if optimizer in self._one_at_a_time:
            self._regrouped = optimizer, optimizer.param_groups
            optimizer.param_groups = memory.single_groups(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self._restore_groups()

    def update_abandoned(self, optimizer: Optimizer) -> None:
        self._state.log.note(
            _HALF_APPLIED.format(self._state.steps.count + 1), topic="half applied", in_error=True
        )
        self._restore_groups()

    def rewound(self) -> None:
        self._restore_groups()

    def undo_first_state(self, error: BaseException) -> Optimizer | None:
        """If a first update failed before any weight changed, clear the optimizer's state and return it."""
        optimizer = self._state.steps.writing
        if optimizer is None or not self._was_fresh or not memory.is_known(optimizer):
            return None
        if not any(group_in(frame) is optimizer.param_groups[0] for frame, _ in walk_tb(error.__traceback__)):
            return None
        optimizer.state.clear()
        self._state.steps.update = None
        self._restore_groups()
        return optimizer

    def _restore_groups(self) -> None:
        if self._regrouped is not None:
            (optimizer, groups), self._regrouped = self._regrouped, None
            optimizer.param_groups = groups

    def _make_room(self, optimizer: Optimizer, meter: Meter) -> None:
        """Slim the update if it would not fit, and raise now if even that would not."""
        monitor, device = self._monitor, meter.device
        state = memory.state_to_come(optimizer, device, with_gradient=True)
        whole = state + memory.temporaries(optimizer, device, one_at_a_time=False)
        is_slim = optimizer in self._one_at_a_time
        if not is_slim and self._fits(whole, meter):
            return
        memory.try_allocating(state + memory.temporaries(optimizer, device, one_at_a_time=True), device)
        if not is_slim:
            self._one_at_a_time.add(optimizer)
            foreseen = Condition(True, "it was foreseen", "no weight had been written")
            conditions = foreseen, Condition(True, "one parameter's update fits")
            figures = sum(whole), monitor.allocated(meter), monitor.ceiling(meter)
            step, action = self._state.steps.count + 1, "update one parameter at a time"
            self._state.log.decide(
                Decision(step, UPDATE, None, *figures, conditions, action, retried=True, rank=self._rank())
            )

    def _may_be_short(self, optimizer: Optimizer, meter: Meter) -> bool:
        if meter.name == "cpu" and self._monitor.limit is None:
            return False
        if optimizer not in self._sizes:
            self._sizes[optimizer] = sum(each.nbytes for each in parameters_of(optimizer))
        return self._taken(meter) + _MOST_COPIES * self._sizes[optimizer] > self._monitor.obtainable(meter)

    def _fits(self, sizes: list[int], meter: Meter) -> bool:
        if self._taken(meter) + 2 * sum(sizes) <= self._monitor.obtainable(meter):
            return True
        try:
            memory.try_allocating(sizes, meter.device)
        except torch.OutOfMemoryError:
            return False
        return True

    def _taken(self, meter: Meter) -> int:
        return self._monitor.allocated() if meter.name == "cpu" else meter.read().reserved

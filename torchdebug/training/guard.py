"""Keeping an optimizer from running out of memory half-way through an update, which nothing could undo."""

from traceback import walk_tb
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim import Optimizer

from torchdebug._torch_private.optimizer_frames import group_in
from torchdebug.reports.decision import Condition, Decision
from torchdebug.training import appetite
from torchdebug.training.monitor import Monitor
from torchdebug.training.record import Record
from torchdebug.training.steps import UPDATE

# No known optimizer takes more than this many times its parameters.
_MOST_COPIES = 6
_HALF_APPLIED = (
    "The optimizer's update of step {} failed half-way: some weights and optimizer state may have changed, "
    "and others not. Restore them from a checkpoint; --snapshot step keeps a copy to go back to."
)


class UpdateGuard:
    def __init__(self, monitor: Monitor, record: Record) -> None:
        self.under_way: Optimizer | None = None
        """The optimizer that may be writing to the weights."""
        self.in_closure = False
        self._monitor, self._record = monitor, record
        self._groups: list[dict[str, Any]] | None = None
        self._was_fresh = False
        self._sizes: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._one_at_a_time: WeakSet[Optimizer] = WeakSet()

    def make_room(self, optimizer: Optimizer, step: int, rank: int | None) -> None:
        """Slim the update if it would not fit, and raise now if even that would not."""
        if not appetite.is_known(optimizer) or not self._may_be_short(optimizer):
            return
        monitor, device = self._monitor, self._monitor.meter.device
        state = appetite.state_to_come(optimizer, device, with_gradient=True)
        whole = state + appetite.temporaries(optimizer, device, one_at_a_time=False)
        is_slim = optimizer in self._one_at_a_time
        if not is_slim and self._fits(whole):
            return
        appetite.try_allocating(state + appetite.temporaries(optimizer, device, one_at_a_time=True), device)
        if not is_slim:
            self._one_at_a_time.add(optimizer)
            foreseen = Condition(True, "it was foreseen", "no weight had been written")
            conditions = foreseen, Condition(True, "one parameter's update fits")
            figures = sum(whole), monitor.allocated(), monitor.ceiling()
            action = "update one parameter at a time"
            self._record.decide(
                Decision(step, UPDATE, None, *figures, conditions, action, retried=True, rank=rank)
            )

    def abandon(self, step: int) -> bool:
        """Report an update that began and never ended, even if the user's own handler swallowed the error."""
        if self.under_way is None or self.in_closure:
            return False
        self._record.note(_HALF_APPLIED.format(step), topic="half applied", in_error=True)
        self.end()
        return True

    def begin(self, optimizer: Optimizer) -> None:
        self.under_way, self._was_fresh = optimizer, not optimizer.state
        if optimizer in self._one_at_a_time:
            self._groups, optimizer.param_groups = optimizer.param_groups, appetite.single_groups(optimizer)

    def end(self) -> None:
        if self.under_way is not None and self._groups is not None:
            self.under_way.param_groups = self._groups
        self.under_way = self._groups = None

    def undo_first_state(self, error: BaseException) -> bool:
        """If the first update failed while it built its state, no weight has changed: clear the state."""
        optimizer = self.under_way
        if optimizer is None or not self._was_fresh or not appetite.is_known(optimizer):
            return False
        if not any(group_in(frame) is optimizer.param_groups[0] for frame, _ in walk_tb(error.__traceback__)):
            return False
        optimizer.state.clear()
        return True

    def _may_be_short(self, optimizer: Optimizer) -> bool:
        monitor = self._monitor
        if monitor.meter.name == "cpu" and monitor.limit is None:
            return False
        if optimizer not in self._sizes:
            self._sizes[optimizer] = sum(each.nbytes for each in appetite.parameters_of(optimizer))
        return self._taken() + _MOST_COPIES * self._sizes[optimizer] > monitor.obtainable()

    def _fits(self, sizes: list[int]) -> bool:
        if self._taken() + 2 * sum(sizes) <= self._monitor.obtainable():
            return True
        try:
            appetite.try_allocating(sizes, self._monitor.meter.device)
        except torch.OutOfMemoryError:
            return False
        return True

    def _taken(self) -> int:
        monitor = self._monitor
        return monitor.allocated() if monitor.meter.name == "cpu" else monitor.meter.read().reserved

"""Keeping an optimizer from running out of memory half-way through an update, which nothing could undo."""

from traceback import walk_tb
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim import Optimizer

from torchdebug._torch_private.optimizer_frames import is_creating_state
from torchdebug.training import appetite
from torchdebug.training.monitor import Monitor

# No known optimizer takes more than this many times its parameters.
_MOST_COPIES = 6


class UpdateGuard:
    def __init__(self, monitor: Monitor) -> None:
        self.under_way: Optimizer | None = None
        """The optimizer that may be writing to the weights."""
        self._monitor = monitor
        self._groups: list[dict[str, Any]] | None = None
        self._was_fresh = False
        self._sizes: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._one_at_a_time: WeakSet[Optimizer] = WeakSet()

    def make_room(self, optimizer: Optimizer) -> int:
        """Raise now if the update cannot fit. Returns the bytes that it wanted if it has just been slimmed."""
        if not appetite.is_known(optimizer) or not self._may_be_short(optimizer):
            return 0
        device, wanted = self._monitor.meter.device, 0
        state = appetite.state_to_come(optimizer, device, with_gradient=True)
        if optimizer not in self._one_at_a_time:
            sizes = state + appetite.temporaries(optimizer, device, one_at_a_time=False)
            if self._fits(sizes):
                return 0
            wanted = sum(sizes)
        appetite.try_allocating(state + appetite.temporaries(optimizer, device, one_at_a_time=True), device)
        self._one_at_a_time.add(optimizer)
        return wanted

    def begin(self, optimizer: Optimizer) -> None:
        self.under_way, self._was_fresh = optimizer, not optimizer.state
        if optimizer in self._one_at_a_time:
            self._groups, optimizer.param_groups = optimizer.param_groups, appetite.single_groups(optimizer)

    def end(self) -> None:
        if self.under_way is not None and self._groups is not None:
            self.under_way.param_groups = self._groups
        self.under_way = self._groups = None

    def undo_first_state(self, error: BaseException) -> bool:
        """If the very first update failed while it built its state, no weight has changed: clear the state."""
        optimizer = self.under_way
        if optimizer is None or not self._was_fresh or not appetite.is_known(optimizer):
            return False
        frames = (frame for frame, _ in walk_tb(error.__traceback__) if is_creating_state(frame))
        if not any(frame.f_locals.get("group") is optimizer.param_groups[0] for frame in frames):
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

"""Keeps an optimizer from running out of memory half-way through an update, which nothing could undo."""

from collections.abc import Callable
from traceback import walk_tb
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from torchdebug._torch_private.frames import group_in
from torchdebug._util.sizes import MIB
from torchdebug.memory.meter import USABLE_SHARE, Meter
from torchdebug.memory.moved import MOVED
from torchdebug.reports.decision import Condition, Decision
from torchdebug.training.events import Actor
from torchdebug.training.recovery.optimizer import memory
from torchdebug.training.recovery.resume.resumer import Resumer
from torchdebug.training.state import RunState
from torchdebug.training.state.steps import UPDATE

_BUCKET = 64 * MIB
# The first update makes the optimizer's state, and so is not like the others.
_UPDATES_MEASURED = 2
_HALF_APPLIED = (
    "The optimizer's update of step {} failed half-way: some weights and optimizer state may have changed, "
    "and others not. Restore them from a checkpoint; --snapshot step keeps a copy to go back to."
)


class UpdateGuard(Actor):
    """Updates a few parameters at a time where a foreach update's temporaries would be the peak.

    Where the update would not fit it takes one at a time. If even that would fail, it fails before any write.
    """

    def __init__(self, state: RunState, resumer: Resumer, rank: Callable[[], int | None]) -> None:
        self._state = state
        self._monitor = state.monitor
        self._resumer = resumer
        self._rank = rank
        self._regrouped: tuple[Optimizer, list[dict[str, Any]]] | None = None
        self._was_fresh = False
        self._bucket_sizes: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._updates: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()

    def check_update(self, optimizer: Optimizer) -> None:
        if not memory.is_known(optimizer):
            return
        self._updates[optimizer] = self._updates.get(optimizer, 0) + 1
        for meter in (self._monitor.meter, *self._monitor.further):
            if self._updates[optimizer] <= _UPDATES_MEASURED and self._sets_peak(optimizer, meter):
                self._bucket_sizes.setdefault(optimizer, _BUCKET)
            if self._resumer.is_armed and (meter.name != "cpu" or self._monitor.limit is not None):
                self._make_room(optimizer, meter)

    def update_started(self, optimizer: Optimizer) -> None:
        self._was_fresh = not optimizer.state
        if optimizer in self._bucket_sizes:
            self._regrouped = optimizer, optimizer.param_groups
            optimizer.param_groups = memory.in_buckets(optimizer, self._bucket_sizes[optimizer])

    def after_update(self, optimizer: Optimizer) -> None:
        self._restore_groups()

    def update_abandoned(self, optimizer: Optimizer) -> None:
        step = self._state.steps.count + 1
        self._state.log.note(_HALF_APPLIED.format(step), topic="half applied", in_error=True)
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
            optimizer, groups = self._regrouped
            self._regrouped = None
            optimizer.param_groups = groups

    def _sets_peak(self, optimizer: Optimizer, meter: Meter) -> bool:
        """Return whether the update's temporaries would be the step's peak, and buckets would lower it."""
        if self._state.options.checkpoint != "all" or not self._monitor.is_exact:
            return False
        reading = meter.read()
        at_once = sum(memory.temporaries(optimizer, meter.device, one_at_a_time=False))
        one_at_a_time = sum(memory.temporaries(optimizer, meter.device, one_at_a_time=True))
        return at_once > max(_BUCKET, one_at_a_time) and reading.allocated + at_once > reading.peak

    def _make_room(self, optimizer: Optimizer, meter: Meter) -> None:
        """Update one parameter at a time if the whole would not fit. Raise now if even that would not."""
        monitor = self._monitor
        device = meter.device
        bucket = self._bucket_sizes.get(optimizer)
        usable = monitor.obtainable(meter) * (1 if device.type == "cpu" else USABLE_SHARE)
        free = usable - meter.allocated
        state = memory.state_to_come(optimizer, device, with_gradient=True)
        least = state + memory.temporaries(optimizer, device, one_at_a_time=True)
        whole = sum(state + memory.temporaries(optimizer, device, one_at_a_time=False))
        if bucket is not None:
            whole = min(whole, sum(least) + 2 * bucket)
        # One foreach operator needs all its tensors on the device at once.
        if whole <= free and not MOVED:
            return
        if sum(least) > free + self._resumer.host_room(meter):
            self._resumer.try_allocating(least, device)
        self._bucket_sizes[optimizer] = 0
        if bucket != 0 and whole > free >= sum(least):
            foreseen = Condition(True, "it was foreseen", "no weight had been written")
            conditions = foreseen, Condition(True, "one parameter's update fits")
            figures = whole, meter.allocated, monitor.ceiling(meter)
            step = self._state.steps.count + 1
            action = "update one parameter at a time"
            self._state.log.decide(
                Decision(step, UPDATE, None, *figures, conditions, action, retried=True, rank=self._rank())
            )

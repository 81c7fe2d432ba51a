"""Switches resuming on when a failure is plausible, and brings moved storages back when there is room."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer

from torchdebug._introspect.module_paths import module_table
from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private import unavailable
from torchdebug._torch_private.dispatch import WATCHING, constructors_seen_by_modes
from torchdebug._torch_private.graph import running_node
from torchdebug._torch_private.pointers import watching_exports
from torchdebug._util.sizes import format_size
from torchdebug.memory import moved
from torchdebug.memory.meter import Meter
from torchdebug.reports.decision import Decision
from torchdebug.reports.run import Resuming, StepRecord
from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.events import Actor, Call
from torchdebug.training.recovery.resume.handlers import Handlers
from torchdebug.training.recovery.resume.mode import ResumingMode
from torchdebug.training.recovery.resume.room import RoomMaker
from torchdebug.training.recovery.resume.storages import KINDS, Storages, storages_in
from torchdebug.training.state import RunState

# The second step is the first that holds the optimizer's state.
_STEPS_ARMED = 2
# The mode stays on if a step's peak passes the first share of the memory, or the cache passes the second.
_LARGE_SHARE = 1 / 3
_TIGHT_SHARE = 0.8
# Other processes always come and go a little.
_NOTABLE_FALL = 0.02
# When the run ends, storages come back up to this share. The rest is left for printing and saving.
_FULL_SHARE = 0.95
_DEEPEST = 4
_MOST_UNTRIED = 1000

_Size = tuple[int, int]
"""The elements of a call's inputs, and their longest dimension."""
_Kind = tuple[Hashable, ...]
"""What a call's memory depends on besides: gradients, the module's mode, and which arguments it has."""


class Resumer(Actor):
    """Owns the resuming mode, which costs microseconds an operator. A steady step with room runs without it.

    It is armed for the first steps, and for as many after any of these: a new kind of call or optimizer, an
    input larger than any that had room, a failure, a cache reset, a fall in free memory, or a step that used
    a third of the device. It stays armed while anything is on the host, and under a limit on the CPU.
    """

    def __init__(self, state: RunState, checkpointing: Checkpointing, rank: Callable[[], int | None]) -> None:
        self.is_suspended: Callable[[], bool] = lambda: False
        self._state = state
        self._monitor = state.monitor
        self._storages = Storages(state)
        self._handlers = Handlers()
        self._room = RoomMaker(state, checkpointing, self._storages, self._handlers, rank)
        self._mode = ResumingMode(self._room, self._storages, lambda: not self.is_suspended())
        self._is_on = False
        self._steps_left = _STEPS_ARMED
        self._safe_sizes = module_table()
        """For each module and kind of call, the largest input of a step that had room."""
        self._untried: deque[tuple[dict[_Kind, _Size], _Kind, _Size]] = deque(maxlen=_MOST_UNTRIED)
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._obtainable: dict[str, int] = {}
        """For each GPU, as of the last time that it rose or fell notably."""
        self._undo_arming = ExitStack()

    @property
    def is_armed(self) -> bool:
        return self._mode.is_active

    def host_room(self, meter: Meter) -> int:
        """Return how much could be moved off the device if memory ran out here."""
        return self._room.host_room(meter) if self._mode.is_active else 0

    def try_allocating(self, sizes: Iterable[int], device: torch.device) -> None:
        """Raise the allocator's own error unless these can all be on the device at once."""
        held = []
        try:
            for size in sizes:
                held.append(torch.empty(size, dtype=torch.uint8, device=device))
                self._storages.never_move(storages_in(held[-1:]))
        finally:
            held.clear()

    @contextmanager
    def around_run(self) -> Iterator[None]:
        self._is_on = self._state.options.recovers and not unavailable(WATCHING)
        self._handlers.start()
        try:
            self._arm()
            with watching_exports(self._storages.before_export):
                yield
        finally:
            self._is_on = False
            self._disarm()
            if moved.MOVED:
                self._move_all_back()
            if self._storages.most_moved:
                moved.release_host_cache()

    def around_call(self, call: Call) -> None:
        inputs = [each for each in tensors_in((call.args, call.kwargs), _DEEPEST) if not each.is_nested]
        elements = sum(each.numel() for each in inputs)
        # Attention grows with the square of a length, so a longer batch may need more though it is no larger.
        length = max((max(each.shape, default=0) for each in inputs), default=0)
        safe = self._safe_sizes.setdefault(call.module, {})
        kind = call.is_training, call.module.training, len(call.args), *call.kwargs
        safe_elements, safe_length = safe.get(kind, (0, 0))
        # With no inputs found, as in a batch of graphs, the size is unknown.
        if not inputs or elements > safe_elements or length > safe_length:
            self._untried.append((safe, kind, (elements, length)))
            self._arm()

    def before_update(self, optimizer: Optimizer) -> None:
        # It is about to make its state. A mode that started inside backward would end with its node.
        if optimizer not in self._optimizers and running_node() is None:
            self._optimizers.add(optimizer)
            self._arm()

    def cache_reset(self) -> None:
        """Another process may take what has been given back."""
        self._arm()

    def decided(self, decision: Decision) -> None:
        self._steps_left = _STEPS_ARMED + 1

    def rewound(self) -> None:
        self._arm()

    def step_ended(self, record: StepRecord) -> None:
        if not self._is_on:
            return
        monitor = self._monitor
        has_failed = self._room.last_short_step >= record.step
        self._steps_left -= 1
        if has_failed or self._may_run_out(record):
            self._arm()
        elif not moved.MOVED:
            for safe, kind, (elements, length) in self._untried:
                safe_elements, safe_length = safe.get(kind, (0, 0))
                safe[kind] = max(elements, safe_elements), max(length, safe_length)
            if self._steps_left <= 0 and not (monitor.limit and monitor.meter.name == "cpu"):
                self._disarm()
        self._untried.clear()
        if moved.MOVED and not has_failed and record.peak is not None:
            self._mode.stop()  # It would move other storages to make room.
            try:
                self._storages.move_back_within(int(monitor.meter.obtainable() * _TIGHT_SHARE) - record.peak)
            finally:
                self._mode.start()

    def forked(self) -> None:
        self._is_on = False
        self._mode.stop()

    def report_fields(self) -> dict[str, Any]:
        room = self._room
        most = self._storages.most_moved
        kinds = tuple(kind for kind in KINDS if kind in room.kinds_moved)
        resuming = Resuming(room.steps_short, room.seconds, kinds, tuple(room.short_steps))
        return {"moved": most, "resuming": resuming if room.seconds else None}

    def _may_run_out(self, record: StepRecord) -> bool:
        monitor = self._monitor
        if monitor.meter.name == "cpu":
            return (record.peak or 0) > _LARGE_SHARE * monitor.obtainable()
        return any(map(self._is_crowded, (monitor.meter, *monitor.further)))

    def _is_crowded(self, meter: Meter) -> bool:
        reading = meter.read()
        room = meter.obtainable()
        before = self._obtainable.get(meter.name, room)
        has_fallen = room < before * (1 - _NOTABLE_FALL)
        self._obtainable[meter.name] = room if has_fallen else max(room, before)
        return has_fallen or reading.peak > _LARGE_SHARE * room or reading.reserved > _TIGHT_SHARE * room

    def _arm(self) -> None:
        self._steps_left = _STEPS_ARMED
        if self._is_on and not self._mode.is_active:
            self._mode.start()
            self._undo_arming.enter_context(constructors_seen_by_modes())

    def _disarm(self) -> None:
        if self._mode.is_active:
            self._mode.stop()
            self._undo_arming.close()
            self._storages.forget()
            self._room.uncap()

    def _move_all_back(self) -> None:
        monitor = self._monitor
        monitor.lift_limit()
        if monitor.is_device_usable():
            monitor.meter.release_cache()
            for meter in (monitor.meter, *monitor.further):
                self._storages.move_back_within(int(meter.obtainable() * _FULL_SHARE) - meter.allocated)
        if left := moved.moved_bytes():
            self._state.log.note(
                f"{format_size(left)} of tensors are still on the host, as {monitor.meter.name} has no "
                "room for them. They work as usual, but slowly. The next run fetches them as they are used.",
                in_error=True,
            )

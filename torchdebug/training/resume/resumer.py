"""Switches resuming on when a failure is plausible, and brings moved storages back when there is room."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from torchdebug._introspect.tensors import tensors_in
from torchdebug._introspect.weak import module_table
from torchdebug._sizes import format_size
from torchdebug._torch_private import unavailable
from torchdebug._torch_private.compiler import wrapped_builtin
from torchdebug._torch_private.dispatch import WATCHING, has_mode, put_at_bottom, take_out
from torchdebug._torch_private.pointers import watching_exports
from torchdebug.memory import moved
from torchdebug.memory.limit import obtainable
from torchdebug.memory.meter import Meter
from torchdebug.reports.decision import Decision
from torchdebug.reports.run import Resuming, StepRecord
from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.events import Call, Subscriber
from torchdebug.training.resume.handlers import Handlers
from torchdebug.training.resume.mode import NOT_RESUMED, ResumingMode, why_not_resumed
from torchdebug.training.resume.room import RoomMaker
from torchdebug.training.resume.storages import KINDS, Storages, storages_in
from torchdebug.training.state import RunState

# The second step is the first that holds the optimizer's state.
_STEPS_ARMED = 2
_TIGHT_SHARE = 0.8
# At the end, the rest is left for printing and saving.
_FULL_SHARE = 0.95
_DEEPEST = 4
_MOST_UNTRIED = 1000

_Size = tuple[int, int]
"""The elements of a call's inputs, and their longest dimension."""


class Resumer(Subscriber):
    """Owns the resuming mode, which costs microseconds an operator. A steady step with room runs without it.

    It is armed for the first steps, and for as many after an input larger than any that had room, a failure,
    or a step that used most of the device. It stays armed while anything is on the host, and under a limit on
    the CPU.
    """

    def __init__(self, state: RunState, checkpointing: Checkpointing, rank: Callable[[], int | None]) -> None:
        self.is_suspended: Callable[[], bool] = lambda: False
        self._state, self._monitor = state, state.monitor
        self._storages, self._handlers = Storages(state), Handlers()
        self._room = RoomMaker(state, checkpointing, self._storages, self._handlers, rank)
        self._mode = ResumingMode(self._room, self._storages, lambda: not self.is_suspended())
        self._is_on = self._is_armed = False
        self._steps_left = _STEPS_ARMED
        self._safe_sizes = module_table()
        """For each module, in training and not, the largest input of a step that had room."""
        self._untried: deque[tuple[dict[bool, _Size], bool, _Size]] = deque(maxlen=_MOST_UNTRIED)
        self._constructors: ExitStack | None = None

    @property
    def is_armed(self) -> bool:
        return self._is_armed

    def host_room(self, meter: Meter) -> int:
        """Return how much could be moved off the device if memory ran out here."""
        return self._room.host_room(meter) if self._is_armed else 0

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
            self._switch_off()
            if moved.MOVED:
                self._move_all_back()
            if self._storages.most_moved:
                moved.release_host_cache()

    def around_call(self, call: Call) -> None:
        sizes = [each for each in tensors_in((call.args, call.kwargs), _DEEPEST) if not each.is_nested]
        # Attention grows with the square of a length, so a longer batch may need more though it is no larger.
        size = (
            sum(each.numel() for each in sizes),
            max((max(each.shape, default=0) for each in sizes), default=0),
        )
        safe = self._safe_sizes.setdefault(call.module, {})
        before = safe.get(call.is_training, (0, 0))
        if not sizes or size[0] > before[0] or size[1] > before[1]:  # A graph batch hides its tensors.
            self._untried.append((safe, call.is_training, size))
            self._arm()

    def decided(self, decision: Decision) -> None:
        self._steps_left = _STEPS_ARMED + 1

    def rewound(self) -> None:
        self._arm()

    def step_ended(self, record: StepRecord) -> None:
        if not self._is_on:
            return
        monitor, has_failed = self._monitor, self._room.last_short_step >= record.step
        self._steps_left -= 1
        if has_failed or self._is_tight(record):
            self._arm()
            self._watch_constructors()
        elif not moved.MOVED:
            for safe, is_training, size in self._untried:
                before = safe.get(is_training, size)
                safe[is_training] = max(size[0], before[0]), max(size[1], before[1])
            if self._steps_left <= 0 and not (monitor.limit and monitor.meter.name == "cpu"):
                self._disarm()
        self._untried.clear()
        if moved.MOVED and not has_failed and record.peak is not None:
            take_out(self._mode)  # It would move other storages to make room.
            try:
                self._storages.move_back_within(int(obtainable(monitor.meter) * _TIGHT_SHARE) - record.peak)
            finally:
                put_at_bottom(self._mode)

    def forked(self) -> None:
        self._is_on = self._is_armed = False
        take_out(self._mode)

    def report_fields(self) -> dict[str, Any]:
        room, most = self._room, self._storages.most_moved
        kinds = tuple(kind for kind in KINDS if kind in room.kinds_moved)
        resuming = Resuming(room.steps_short, room.seconds, kinds, tuple(room.short_steps))
        return {"moved": most, "resuming": resuming if room.seconds else None}

    def _is_tight(self, record: StepRecord) -> bool:
        monitor = self._monitor
        if monitor.meter.name == "cpu":
            return (record.peak or 0) > _TIGHT_SHARE * monitor.obtainable()
        meters = (monitor.meter, *monitor.further)
        return any(meter.read().reserved > _TIGHT_SHARE * obtainable(meter) for meter in meters)

    def _arm(self) -> None:
        self._steps_left = _STEPS_ARMED
        if self._is_on and not self._is_armed:
            self._is_armed = True
            put_at_bottom(self._mode)

    def _disarm(self) -> None:
        if self._is_armed:
            self._is_armed = False
            take_out(self._mode)
            self._storages.forget()
            self._room.uncap()

    def _switch_off(self) -> None:
        self._is_on = False
        self._disarm()
        if self._constructors is not None:
            self._constructors.close()

    def _watch_constructors(self) -> None:
        """These allocate with modes off. Wrapping them confuses compilers, so it waits for a need."""
        if self._is_on and self._constructors is None:
            self._constructors = ExitStack()
            for name in ("tensor", "as_tensor"):
                self._constructors.enter_context(wrapped_builtin(torch, name, self._construct))

    def _construct(self, construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return construct(*args, **kwargs)
        except RuntimeError as error:
            if not has_mode(self._mode) or why_not_resumed(error):  # Another thread, or it has been tried.
                raise
            take_out(self._mode)
            try:
                result = self._mode.resume(
                    error, partial(construct, *args, **kwargs), list(storages_in(args))
                )
            finally:
                put_at_bottom(self._mode)
            if result is NOT_RESUMED:
                raise
            return result

    def _move_all_back(self) -> None:
        monitor = self._monitor
        monitor.lift_limit()
        if monitor.is_device_usable():
            monitor.meter.release_cache()
            for meter in (monitor.meter, *monitor.further):
                self._storages.move_back_within(
                    int(obtainable(meter) * _FULL_SHARE) - monitor.allocated(meter)
                )
        if left := moved.moved_bytes():
            self._state.log.note(
                f"{format_size(left)} of tensors are still on the host, as {monitor.meter.name} has no "
                "room for them. They work as usual, but slowly. The next run fetches them as they are used.",
                in_error=True,
            )

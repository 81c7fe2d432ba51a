"""Frees memory for an operator that has run out of it, the cheapest way first, and records the decision."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import UntypedStorage, nn

from torchdebug._introspect.frames import traceback_of
from torchdebug._torch_private import unavailable
from torchdebug._torch_private.cuda import has_captured_graphs
from torchdebug._torch_private.graph import running_node
from torchdebug._torch_private.pointers import MOVING
from torchdebug._util.oom import OutOfMemory, Usage
from torchdebug._util.sizes import MIB, format_size
from torchdebug._util.text import listed
from torchdebug.errors.losses import THE_LOSS, is_in_loss_function, is_loss_node
from torchdebug.errors.module_stack import calls_in, module_at_fault, origin_of, path_at_fault
from torchdebug.memory import moved
from torchdebug.memory.meter import Meter, meter_for
from torchdebug.memory.reset import reset_devices
from torchdebug.reports.decision import Condition, Decision
from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.recovery.resume.handlers import Handlers
from torchdebug.training.recovery.resume.storages import Storages
from torchdebug.training.state import RunState

# Each failure makes a GPU wait, so move this share of its memory more than is needed now.
_SPARE_SHARE = 1 / 16
# More than one page of an expandable segment.
_MARGIN = 24 * MIB
_MOST_STEPS_KEPT = 1000
_REPEATABLE = "the operator can be repeated"
_HOST = "the host has room"
_MOVING_IS_ENOUGH = "moving tensors to the host is enough"
RESET_IS_ENOUGH = "a cache reset is enough"


@dataclass
class Shortage:
    """One operator's out-of-memory error, from its first failure until it succeeds or is given up."""

    memory: OutOfMemory
    """What the latest failure said."""
    why_not_repeatable: str
    in_use: Sequence[UntypedStorage]
    """The operator's own arguments."""
    conditions: dict[str, Condition] = field(default_factory=dict)
    moved: Counter[str] = field(default_factory=Counter)
    remedy: str = ""
    allocated: int = 0
    usage: Usage | None = None
    """Like `allocated`, it is from the first failure."""

    def check(self, holds: bool, statement: str, reason: str = "") -> None:
        """Record, for the report, whether a condition for resuming holds."""
        self.conditions[statement] = Condition(holds, statement, reason)


class RoomMaker:
    """Tries a cache reset, then expandable segments, and then moves idle storages to the host."""

    def __init__(
        self,
        state: RunState,
        checkpointing: Checkpointing,
        storages: Storages,
        handlers: Handlers,
        rank: Callable[[], int | None],
    ) -> None:
        self.steps_short = 0
        self.last_short_step = 0
        self.short_steps: deque[int] = deque(maxlen=_MOST_STEPS_KEPT)
        self.seconds = 0.0
        """Spent on freeing memory and on fetching storages."""
        self.kinds_moved: Counter[str] = Counter()
        self._state = state
        self._monitor = state.monitor
        self._checkpointing = checkpointing
        self._storages = storages
        self._handlers = handlers
        self._rank = rank
        self._decisions: dict[tuple[str, str], Decision] = {}
        self._useless_reset: Condition | None = None
        self._has_expanded = False
        self._uncap: Callable[[], None] | None = None

    def remedies(self, shortage: Shortage) -> Iterator[None]:
        """Free some more memory each time that this is advanced. It ends when nothing more can be done."""
        step = self._state.steps.count + 1
        if step != self.last_short_step:
            self.steps_short += 1
            self.last_short_step = step
            self.short_steps.append(step)
        meter = self._meter(shortage)
        shortage.allocated = meter.allocated
        shortage.usage = shortage.memory.usage
        if handler := self._handlers.waiting():
            shortage.check(False, "nothing is waiting to catch the error", handler)
            return
        reason = self._why_not(shortage, meter)
        shortage.check(not reason, _REPEATABLE, reason)
        if reason:
            return
        self._cap(meter)
        # A reset takes a tenth of a second, so one that did not help is not tried first again.
        if (earlier := self._useless_reset) is None:
            yield from self._reset(shortage, meter)
        else:
            shortage.conditions[RESET_IS_ENOUGH] = earlier
        if meter.device.type == "cuda" and meter is self._monitor.meter and not self._has_expanded:
            self._has_expanded = True
            if self._monitor.expand_segments():
                shortage.remedy = "switched to expandable segments"
                yield
        yield from self._move(shortage, meter)
        if earlier is not None or self._uncap is not None:
            self.uncap()
            yield from self._reset(shortage, meter)

    def succeeded(self, shortage: Shortage) -> None:
        state = self._state
        key = shortage.remedy, state.steps.phase
        if key in self._decisions:
            self._decisions[key] = state.log.count_repeat(self._decisions[key])
            return
        action = shortage.remedy
        if shortage.moved:
            what = listed([f"{format_size(size)} of {kind}" for kind, size in shortage.moved.items()])
            action = f"moved {what} to the host"
        path, module = self._running_module()
        self._decisions[key] = Decision(
            step=state.steps.count + 1,
            phase=state.steps.phase,
            module=path,
            layer=state.models.name_at(path, module),
            wanted=shortage.memory.wanted,
            in_use=shortage.allocated,
            capacity=self._monitor.ceiling(self._meter(shortage)),
            conditions=(Condition(True, "the device is still usable"), *shortage.conditions.values()),
            action=f"{action} and went on",
            retried=True,
            rank=self._rank(),
            cached=shortage.usage.cached if shortage.usage else 0,
            outside=shortage.usage.outside if shortage.usage else 0,
        )
        state.log.decide(self._decisions[key])

    def host_room(self, meter: Meter) -> int:
        """Return how much more could be moved off the device if memory ran out here."""
        if self._why_not_move(meter) or self._handlers.waiting():
            return 0
        return max(0, self._storages.allowance - moved.host_bytes())

    def uncap(self) -> None:
        if self._uncap is not None:
            self._uncap()
            self._uncap = None

    def _why_not(self, shortage: Shortage, meter: Meter) -> str:
        if shortage.why_not_repeatable:
            return shortage.why_not_repeatable
        if meter.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "a CUDA graph is being captured"
        if (shortage.memory.wanted or 0) > self._monitor.ceiling(meter):
            return "it wants more than there is in all"
        return "" if self._monitor.is_device_usable() else "the device is broken"

    def _reset(self, shortage: Shortage, meter: Meter) -> Iterator[None]:
        [reset] = reset_devices([meter], first=self._monitor.release_tracebacks).devices
        freed = reset.before.allocated - reset.after.allocated if meter.name == "cpu" else reset.freed
        reason = f"it freed {format_size(max(0, freed))}"
        if not shortage.moved:
            self._useless_reset = None
            shortage.remedy = "reset the caches"
            shortage.check(True, RESET_IS_ENOUGH, reason)
        yield
        shortage.check(False, RESET_IS_ENOUGH, reason)
        self._useless_reset = Condition(False, RESET_IS_ENOUGH, "it has been tried")

    def _move(self, shortage: Shortage, meter: Meter) -> Iterator[None]:
        storages = self._storages
        device = meter.device
        reason = self._why_not_move(meter)
        if not reason and device.type == "cuda" and has_captured_graphs():
            reason = "a CUDA graph holds their addresses"
        if reason:
            shortage.check(False, "tensors can move to the host", reason)
            return
        storages.take_census()
        spare = int(self._monitor.ceiling(meter) * _SPARE_SHARE)
        while True:
            if device.type == "cuda":
                torch.cuda.synchronize(device)  # Other streams may still be using what moves.
            wanted = shortage.memory.wanted or 0
            lacking = meter.allocated + wanted - meter.obtainable()
            idle = storages.idle(device, shortage.in_use)
            movable = sum(storage.nbytes() for _, storage in idle)
            if movable < max(1, lacking):
                shortage.check(False, _MOVING_IS_ENOUGH, f"{format_size(movable)} could move")
                return
            # What is free on a GPU may lie in gaps, so free as much as the whole allocation there.
            goal = max(lacking, 0 if device.type == "cpu" else wanted)
            chosen = self._within_allowance(idle, goal + spare)
            allowed = f"{format_size(storages.allowance)} allowed"
            if sum(storage.nbytes() for _, storage in chosen) < max(1, lacking):
                shortage.check(False, _HOST, f"{allowed}; --host-limit allows more")
                return
            try:
                for kind, storage in chosen:
                    storages.move_to_host(storage)
                    shortage.moved[kind] += storage.nbytes()
                    self.kinds_moved[kind] += storage.nbytes()
            except (OSError, RuntimeError) as error:
                shortage.check(False, _HOST, str(error).partition("\n")[0])
                return
            del idle, chosen, storage  # They would keep storages alive while the operator runs again.
            self._after_moving(shortage, meter)
            shortage.check(True, _HOST, allowed)
            yield
            spare *= 2

    def _after_moving(self, shortage: Shortage, meter: Meter) -> None:
        shortage.remedy = "moved tensors"
        self._storages.most_moved = max(self._storages.most_moved, moved.moved_bytes())
        moved.release_host_cache(above=self._storages.allowance)
        if shortage.memory.wanted is None:  # Such as cuBLAS, which does not ask torch's allocator.
            meter.release_cache()
        if not self._checkpointing.why_not_more():  # Recomputing is cheaper than moving.
            self._checkpointing.checkpoint_everything()
            self._state.log.note("Once memory had run out, everything was checkpointed.")

    def _within_allowance(
        self, idle: list[tuple[str, UntypedStorage]], goal: int
    ) -> list[tuple[str, UntypedStorage]]:
        chosen = []
        room = self._storages.allowance - moved.host_bytes()
        for kind, storage in idle:
            size = moved.size_on_host(storage.nbytes(), storage.device)
            if goal > 0 and size <= room:
                chosen.append((kind, storage))
                goal -= storage.nbytes()
                room -= size
        return chosen

    def _why_not_move(self, meter: Meter) -> str:
        if reason := unavailable(MOVING):
            return reason
        if not self._storages.allowance:
            return "--host-limit is 0"
        if meter.device.type != "cuda" and not (meter.name == "cpu" and meter is self._monitor.meter):
            return f"not from {meter.name}"
        return "forward runs on other threads" if self._state.models.runs_on_threads else ""

    def _cap(self, meter: Meter) -> None:
        """Make the allocator fail just short of a full device, as torch logs each refusal by the driver."""
        if meter.device.type == "cuda" and self._monitor.limit is None:
            self.uncap()
            self._uncap = meter.impose(meter.obtainable() - _MARGIN)

    def _meter(self, shortage: Shortage) -> Meter:
        own = self._monitor.meter
        named = shortage.memory.device
        return own if named in (None, own.name) else meter_for(str(named))

    def _running_module(self) -> tuple[str | None, nn.Module | None]:
        """Return the path of the innermost module that is running, and the module."""
        frames = self._handlers.stack()[::-1]
        if is_loss_node(running_node()) or is_in_loss_function(frames):
            return THE_LOSS, None
        error = RuntimeError().with_traceback(traceback_of(frames))
        with suppress(Exception):  # A name is not worth a failure.
            calls = calls_in(*origin_of(error))
            return path_at_fault(calls), module_at_fault(calls)
        return None, None

"""The dispatch mode that repeats an operator whose allocation has failed.

Note [Resuming]

- An operator is repeated only if it writes nothing, or nothing until it has all its memory. Its generator and
  any running statistics are put back first, since a kernel may change those and then fail.
- The mode lies beneath every other, apart from the CPU's limit. So they see each operator once.
- A moved storage is fetched before an operator uses it, and that operator's other arguments do not move.
- An operator from outside torch is taken at its schema's word if that says that it writes nothing. A storage
  that any other has been given never moves: a collective may still be using it.
- What cannot be resumed raises the allocator's own error, which carries the reasons for a later decision.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchdebug._torch_private.dispatch import OperationMode
from torchdebug._torch_private.operators import RUNNING_STATISTICS, Operator
from torchdebug._util.oom import out_of_memory
from torchdebug.memory.moved import MOVED
from torchdebug.recompute.recipes import RandomState
from torchdebug.reports.decision import Condition
from torchdebug.training.recovery.resume.room import RoomMaker, Shortage
from torchdebug.training.recovery.resume.storages import Storages, storages_in

_NOT_RESUMED = object()
_CPU = torch.device("cpu")
_WITH_STORAGES = Tensor, tuple, list
_REASONS = "_torchdebug_not_resumed"


def why_not_resumed(error: BaseException) -> tuple[Condition, ...]:
    """Return the conditions that were checked for resuming, if `error` came from an operator."""
    return tuple(vars(error).get(_REASONS, ()))


class ResumingMode(OperationMode):
    height = 1
    # A DTensor comes back with plain operators, of which only some are collectives.
    defers_to = "torch.distributed."

    def __init__(self, room: RoomMaker, storages: Storages, is_wanted: Callable[[], bool]) -> None:
        super().__init__()
        self._room = room
        self._storages = storages
        self._is_wanted = is_wanted

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        # A view reads nothing, except that `numpy()` detaches a tensor and then keeps its address.
        may_read_moved = MOVED and (not operator.is_view or (operator.name == "detach" and args[0].is_cpu))
        if may_read_moved or _is_opaque(operator):
            self._fetch_arguments(operator, args, kwargs)
        has_state = operator.is_random or operator.written or operator.is_foreign
        restore = self._save_state(operator, args, kwargs) if has_state else None
        try:
            result = operator.function(*args, **kwargs)
        except RuntimeError as error:
            in_use = list(storages_in((args, *kwargs.values())))
            call = partial(_call_again, operator, args, kwargs, restore)
            result = self._resume(error, call, in_use, _why_not_repeatable(operator, args, kwargs))
            if result is _NOT_RESUMED:
                raise
        if not operator.is_view and isinstance(result, _WITH_STORAGES) and self._storages.allowance:
            self._storages.note_use(storages_in((result,)))
        return result

    def _resume(
        self,
        error: RuntimeError,
        call: Callable[[], Any],
        in_use: Sequence[UntypedStorage] = (),
        why_not_repeatable: str = "",
    ) -> Any:
        """`call` has failed. Make room and repeat it, and return the result or `_NOT_RESUMED`."""
        memory = out_of_memory(error)
        if memory is not None and memory.certain and self._is_wanted():
            shortage = Shortage(memory, why_not_repeatable, in_use)
            started = time.perf_counter()
            for _ in self._room.remedies(shortage):
                try:
                    result = call()
                except RuntimeError as again:
                    if (memory := out_of_memory(again)) is None:
                        raise
                    shortage.memory = memory
                else:
                    self._room.succeeded(shortage)
                    self._room.seconds += time.perf_counter() - started
                    return result
            vars(error)[_REASONS] = tuple(shortage.conditions.values())
        return _NOT_RESUMED

    def _call(self, call: Callable[[], Any], in_use: Sequence[UntypedStorage]) -> Any:
        try:
            return call()
        except RuntimeError as error:
            if (result := self._resume(error, call, in_use)) is _NOT_RESUMED:
                raise
            return result

    def _fetch_arguments(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> None:
        in_use = list(storages_in((args, *kwargs.values())))
        self._storages.note_use(in_use)
        for storage in in_use:
            if id(storage) in MOVED:
                seconds = self._room.seconds
                started = time.perf_counter()
                self._call(partial(self._storages.move_back, storage), in_use)
                self._room.seconds = seconds + time.perf_counter() - started
        if _is_opaque(operator):
            self._storages.never_move(in_use)

    def _save_state(
        self, operator: Operator, args: Any, kwargs: dict[str, Any]
    ) -> list[Callable[[], object]]:
        """Return functions that put back the running statistics and the generator that a call may change."""
        restore: list[Callable[[], object]] = []
        for position, name in operator.written:
            if name in RUNNING_STATISTICS and args[position] is not None:
                copy = self._call(args[position].clone, list(storages_in(args)))
                restore.append(partial(args[position].copy_, copy))
        if operator.is_random or operator.is_foreign:  # Few people tag their operators.
            values = (*args, *kwargs.values())
            generator = next((each for each in values if isinstance(each, torch.Generator)), None)
            device = kwargs.get("device")
            if not isinstance(device, torch.device):
                device = next((each.device for each in values if isinstance(each, Tensor)), _CPU)
            is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            if device.type != "meta" and not is_capturing:
                restore.append(RandomState(generator, device).restore)
        return restore


def _call_again(
    operator: Operator, args: Any, kwargs: dict[str, Any], restore: list[Callable[[], object]] | None
) -> Any:
    for each in restore or ():
        each()
    return operator.function(*args, **kwargs)


def _is_opaque(operator: Operator) -> bool:
    """Return whether it comes from outside torch, and may write or communicate."""
    return operator.is_foreign and not operator.survives_failure


def _why_not_repeatable(operator: Operator, args: Any, kwargs: dict[str, Any]) -> str:
    if _is_opaque(operator):
        return f"{operator.name} is not one of torch's own, and may write or communicate"
    # The CPU's limit fails an operator only after it has run, and `out=` may be one of the inputs.
    outputs = {id(storage) for storage in storages_in(kwargs.values())} if operator.written else set()
    if not operator.survives_failure or not outputs.isdisjoint(map(id, storages_in(args))):
        return f"{operator.name} may have written half of its result"
    return ""

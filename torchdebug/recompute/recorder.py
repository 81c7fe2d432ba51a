"""Records each operation in a scope as a recipe. What cannot be recorded safely is stored, never guessed."""

import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchdebug._torch_private.autograd import backward_id, top_hooks
from torchdebug._torch_private.compiler import never_compiled
from torchdebug._torch_private.dispatch import OperationMode, note_failure
from torchdebug._torch_private.operators import Operator, convolution_settings, operator_for
from torchdebug._torch_private.sharing import NoDispatch, can_seal, is_sealed, seal, strong, unseal, version
from torchdebug.recompute.kept import Input, Span, geometry_of, protect, span_of
from torchdebug.recompute.policy import Policy
from torchdebug.recompute.recipes import Operation, Place, RandomState, Read, Value, flatten
from torchdebug.recompute.saved import Saved, Slot, pack_other, plain_storage
from torchdebug.recompute.segments import Cutter

# A result this much smaller than its operation's largest tensor, such as a norm's mean, is cheaper to store.
_SLIGHT = 32
_NO_KWARGS: dict[str, Any] = {}


class _Unrecordable(Exception):
    pass


class Recorder(OperationMode):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        self.cutter = Cutter()
        self.slots: dict[int, Slot] = {}
        """By the id of their storage: those whose recipe tells what the storage holds."""
        self.inputs: dict[tuple[int, Span], weakref.ref[Input]] = {}
        self.saved_storages: set[int] = set()
        self.below = top_hooks()
        self.backward_id = backward_id()

    @never_compiled
    def pack(self, tensor: Tensor) -> Any:
        storage = plain_storage(tensor)
        slot = None if storage is None else self.slots.get(id(storage))
        if storage is not None and slot is not None and self._is_current(slot, tensor, storage):
            if not slot.is_saved:
                slot.is_saved = True
                self.cutter.saved(slot)
                self.policy.saved(slot, storage)
            return Saved(tensor, slot)
        self.saved_storages.add(id(storage))
        packed = pack_other(tensor, self.below)
        self.policy.stored(packed, tensor)
        return packed

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or _NO_KWARGS
        operator = operator_for(func)
        try:
            if operator.is_view:
                result = func(*args, **kwargs)
            # With gradients off this may be a custom Function or compiled code, whose kernels reuse buffers.
            elif operator.is_repeatable and torch.is_grad_enabled() and backward_id() == self.backward_id:
                result = self._record(operator, args, kwargs)
            else:
                result = self._run_unrecorded(operator, args, kwargs)
        except RuntimeError as error:
            note_failure(error)
            raise
        self.policy.returned(result)
        return result

    def live_slots(self) -> Iterator[tuple[Slot, UntypedStorage]]:
        for slot in list(self.slots.values()):
            if (storage := strong(slot.reference)) is not None:
                yield slot, storage

    def release(self, slot: Slot, storage: UntypedStorage) -> None:
        """Stop following a storage: from now on it is like one from outside the scope."""
        del self.slots[id(storage)]
        unseal(storage)
        slot.pin(storage)
        self.cutter.spared -= slot.nbytes * slot.is_saved

    def _record(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        written = _written(operator, args, kwargs) if operator.written else ()
        if operator.reshapes_in_place:
            for tensor in written:  # The version moves on, though the bytes stay.
                if (storage := plain_storage(tensor)) is not None:
                    protect(storage)
            return operator.function(*args, **kwargs)
        if not written and self.cutter.is_due():
            self.cutter.cut()
            self.policy.cut()
        tensors: list[Tensor] = []
        try:
            operation = self._describe(operator, args, kwargs, tensors, written)
        except _Unrecordable:
            return self._run_unrecorded(operator, args, kwargs)
        self.policy.before(operation)
        overwritten = self._prepare_writes(operation, tensors, written) if written else ()
        result = operator.function(*args, **kwargs)
        for read, slot in overwritten:
            slot.value = operation.makes(read, slot.nbytes, self.cutter.segment)
        with NoDispatch():
            for read, tensor in zip(operation.reads, tensors, strict=True):
                # Many kernels ask for write access to what they only read.
                if type(read.source) is Value and not is_sealed(tensor):
                    seal(tensor)
            made = self._adopt(operation, result, tensors)
        for place, slot, tensor in made:
            self.policy.made(operation, place, slot, tensor)
        for read, slot in overwritten:
            self.policy.made(operation, read, slot, tensors[operation.reads.index(read)])
        return result

    def _describe(
        self, operator: Operator, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], written: Any
    ) -> Operation:
        if written and operator.name.endswith("_") and not all(map(self._is_ours, written)):
            raise _Unrecordable  # Nothing would come of it but an outer tensor.
        reads: list[Read] = []
        recorded = self._arguments(args, reads, tensors)
        named = (
            dict(zip(kwargs, self._arguments(kwargs.values(), reads, tensors), strict=True))
            if kwargs
            else kwargs
        )
        operation = Operation(operator, recorded, named, reads)
        if operator.is_random:
            generators = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)]
            device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
            operation.random = RandomState(generators[0] if generators else None, device)
        elif operator.name == "convolution":
            operation.settings = convolution_settings()
        return operation

    def _arguments(self, arguments: Iterable[Any], reads: list[Read], tensors: list[Tensor]) -> list[Any]:
        recorded = []
        for argument in arguments:
            if isinstance(argument, Tensor):
                tensors.append(argument)
                argument = Read(self._source(argument), geometry_of(argument))
                reads.append(argument)
            elif type(argument) is list:
                argument = self._arguments(argument, reads, tensors)
            recorded.append(argument)
        return recorded

    def _source(self, tensor: Tensor) -> Value | Input:
        if (storage := plain_storage(tensor)) is None:
            raise _Unrecordable
        slot = self.slots.get(key := id(storage))
        if slot is not None and self._is_current(slot, tensor, storage) and slot.value is not None:
            slot.value.readers += 1
            return slot.value
        span = span_of(tensor, storage)
        reference = self.inputs.get((key, span)) or self.inputs.get((key, (0, storage.nbytes())))
        known = reference and reference()
        if known and known.storage is storage and known.version == version(tensor):
            return known
        return self._new_input(tensor, storage, span)

    def _new_input(self, tensor: Tensor, storage: UntypedStorage, span: Span) -> Input:
        held = Input(tensor, storage, span)
        self.inputs[id(storage), span] = weakref.ref(held)
        self.policy.stored(held, tensor)
        return held

    def _is_ours(self, tensor: Tensor) -> bool:
        storage = plain_storage(tensor)
        slot = self.slots.get(id(storage))
        return storage is not None and slot is not None and self._is_current(slot, tensor, storage)

    def _is_current(self, slot: Slot, tensor: Tensor, storage: UntypedStorage) -> bool:
        """Whether this segment may rely on the slot's recipe. If not, the storage is stored from here on."""
        value, untouched = slot.value, is_sealed(tensor) or not can_seal(tensor)
        if untouched and value is not None and value.segment is self.cutter.segment:
            return True
        self.release(slot, storage)
        if untouched and value is not None:
            value.stored, value.operation = self._new_input(tensor, storage, (0, slot.nbytes)), None
            self.policy.stored(slot.pinned, tensor)
            self.cutter.stored += slot.nbytes
            self.cutter.spared -= slot.nbytes * (not slot.is_saved)
        return False

    def _prepare_writes(
        self, operation: Operation, tensors: list[Tensor], written: Any
    ) -> list[tuple[Read, Slot]]:
        overwritten = []
        for read, tensor in zip(operation.reads, tensors, strict=True):
            if any(tensor is other for other in written):
                read.is_written = True
                protect(storage := tensor.untyped_storage())
                if isinstance(read.source, Value):
                    read.source.storage = None
                    overwritten.append((read, self.slots[id(storage)]))
        return overwritten

    def _adopt(
        self, operation: Operation, result: Any, tensors: list[Tensor]
    ) -> list[tuple[Place, Slot, Tensor]]:
        results = [result] if type(result) is Tensor else flatten(result)
        largest = max([item.nbytes for item in (*results, *tensors) if type(item) in _SIZED], default=0)
        made: list[tuple[Place, Slot, Tensor]] = []
        for index, tensor in enumerate(results):
            # A scalar gets no recipe, or a logged loss would pin its batch.
            if type(tensor) is not Tensor or (storage := plain_storage(tensor)) is None or tensor.numel() < 2:
                continue
            key, nbytes = id(storage), storage.nbytes()
            if nbytes * _SLIGHT <= largest or key in self.slots:
                continue
            if any(other.device != tensor.device or other.untyped_storage() is storage for other in tensors):
                continue
            if can_seal(tensor):
                try:
                    seal(tensor)
                except RuntimeError:  # Memory that another library owns.
                    continue
            value = operation.makes(index, nbytes, self.cutter.segment)
            slot = self.slots[key] = Slot(value, weakref.ref(storage, partial(self.slots.pop, key)))
            self.cutter.made(slot)
            made.append((index, slot, tensor))
        return made

    def _run_unrecorded(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        written = _written(operator, args, kwargs)
        arguments = flatten([*args, *kwargs.values()])
        # Collectives write to their arguments, later, and do not say so.
        for tensor in arguments if operator.is_foreign else written:
            for storage in _storages_of(tensor):
                if (slot := self.slots.get(id(storage))) is not None:
                    self.release(slot, storage)
                if operator.name.endswith("_") or any(tensor is other for other in written):
                    protect(storage)
        sealed = [
            item for item in arguments if type(item) is Tensor and id(plain_storage(item)) in self.slots
        ]
        sealed = [tensor for tensor in sealed if is_sealed(tensor)]
        self.policy.before(None)
        result = operator.function(*args, **kwargs)
        with NoDispatch():
            for tensor in sealed:
                seal(tensor)
        return result


_SIZED = (Tensor, torch.nn.Parameter)


def _written(operator: Operator, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    values = [
        args[position] if position < len(args) else kwargs.get(name) for position, name in operator.written
    ]
    return [tensor for tensor in flatten(values) if isinstance(tensor, Tensor)]


def _storages_of(value: object) -> list[UntypedStorage]:
    """Of any kind of tensor, since a write through a subclass or a conjugate view is a write all the same."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return []
    try:
        return [value.untyped_storage()]
    except RuntimeError:
        return []

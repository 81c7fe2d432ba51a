"""Records the operations in a checkpoint scope, so that backward can replay them.

Note [Recording and replay]

Each result that the scope makes is a `Value`, whose recipe is the `Operation` that made it. Autograd saves
a `Saved` in place of the tensor, and unpacking that replays the recipes which it needs. These invariants
make the replay exact:

- A storage is in `SourceTable.slots` only while its recipe describes its bytes. A recorded write gives it a
  new `Value`. Any other write, seen here or by the write detector, takes it out, and it is stored.
- A recipe reads only values of its own segment and `Input`s, so a replay never leaves its segment.
- Recipes are made independent of an `Input` before it can change. After an unseen write, replay raises.
- An operation is recorded only if running it again gives the same bits. When in doubt, its result is stored.
- Replay has no side effects. It writes to copies, and puts generators and backend switches back.
- Recipes are made and read on CUDA's default stream only, since no event orders a replay with other
  streams. A graph is never captured on the default stream, so nothing is recorded during a capture.

Stored, and not recorded:

- Results of sparse operations, tensor subclasses, custom operators, `out=` and cuDNN's RNNs, results whose
  shape depends on the data, and whatever is made with gradients off.
- On a GPU, results of operators that use atomics, of convolutions under `cudnn.benchmark`, and of transposed
  convolutions outside deterministic mode.
- A tensor that NumPy or a raw pointer has touched, and a result that a custom `Function` saves after the
  scope or that a foreach or fused operator is given.

Batches and buffers may be refilled by any means, so no recipe relies on one that autograd has not saved.
A result that is no larger than such an `Input` is stored, and otherwise the `Input` is copied when the scope
ends. Weights and other tensors that need gradients are watched instead, by a run's `InputGuard`. A write
through a raw pointer is not seen if it is to one of those on a GPU (the CPU compares checksums), or to a
result that autograd has saved and that nothing reads again.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, get_num_threads, is_grad_enabled

from torchdebug._torch_private.autograd import backward_id, is_forward_ad_enabled, top_hooks
from torchdebug._torch_private.compiler import never_compiled
from torchdebug._torch_private.cuda import is_on_side_stream
from torchdebug._torch_private.dispatch import OperationMode
from torchdebug._torch_private.graph import next_number
from torchdebug._torch_private.operators import PRODUCTS, Operator, varies_on_gpu, written_by
from torchdebug._torch_private.sharing import (
    NoDispatch,
    any_storage,
    arm_write_detector,
    can_detect_writes,
    is_unwritten,
)
from torchdebug._torch_private.switches import switches_for
from torchdebug._torch_private.transforms import is_in_dual_level
from torchdebug.recompute.kept import Input, geometry_of, protect
from torchdebug.recompute.policy import Policy
from torchdebug.recompute.recipes import Operation, RandomState, Read, Value, flatten
from torchdebug.recompute.saved import Saved, Slot, pack_other, plain_storage
from torchdebug.recompute.sources import SourceTable

# A result this much smaller than its operation's largest tensor, such as a norm's mean, is cheaper to store.
_SLIGHT = 32
# Asking whether something is a tensor is slow where it is not.
_SCALARS = frozenset({int, float, bool, type(None), list})

_Argument = tuple[Read, Tensor, UntypedStorage]


class _Unrecordable(Exception):
    pass


class Recorder(OperationMode):
    """The dispatch mode and the saved-tensor hook of one scope.

    The mode runs each operation and gives its results recipes. `pack` hands autograd a reference to the
    recipe in place of the tensor. The policy hears of both, and may keep results to spare their replay.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        self.sources = SourceTable()
        self._below = top_hooks()
        self._backward_id = backward_id()

    @never_compiled
    def pack(self, tensor: Tensor) -> Any:
        storage = plain_storage(tensor)
        if storage is not None and id(storage) in self.sources.slots and is_on_side_stream():
            self.sources.release(self.sources.slots[id(storage)], storage)
        slot = None if storage is None else self.sources.current(tensor, storage)
        if storage is not None and slot is not None:
            if not slot.is_saved:
                slot.is_saved = True
                self.sources.saved_slots.append(weakref.ref(slot))
                self.sources.segmenter.saved(slot)
                self.policy.saved(slot, storage)
            return Saved(tensor, slot)
        self.sources.saved_inputs.add(id(storage))
        return pack_other(tensor, self._below)

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.is_view:
            result = operator.function(*args, **kwargs)
        elif not self._can_replay(operator, args):
            result = self._run_unrecorded(operator, args, kwargs)
        elif operator.written:
            result = self._record_write(operator, args, kwargs)
        else:
            if self.sources.segmenter.is_due():
                self.sources.segmenter.cut()
                self.policy.cut()
            result = self._record(operator, args, kwargs, ())
        self.policy.returned(result)
        return result

    def _can_replay(self, operator: Operator, args: Any) -> bool:
        # With gradients off this may be a custom Function or compiled code, whose kernels reuse buffers.
        if not (operator.is_repeatable and is_grad_enabled() and backward_id() == self._backward_id):
            return False
        if is_in_dual_level() or is_on_side_stream():
            return False
        return not (operator.may_vary and varies_on_gpu(operator, args))

    def _record_write(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        written = written_by(operator, args, kwargs)
        storages = [plain_storage(tensor) for tensor in written]
        if operator.reshapes_in_place:
            for storage in storages:  # The version moves on, though the bytes stay.
                if storage is not None:
                    protect(storage)
            return operator.function(*args, **kwargs)
        pairs = zip(written, storages, strict=True)
        is_ours = all(
            storage is not None and self.sources.current(tensor, storage) for tensor, storage in pairs
        )
        if operator.name.endswith("_") and not is_ours:  # It only changes a tensor from outside the scope.
            return self._run_unrecorded(operator, args, kwargs)
        return self._record(operator, args, kwargs, written)

    def _record(
        self, operator: Operator, args: Any, kwargs: dict[str, Any], written: Sequence[Tensor]
    ) -> Any:
        tensors: list[_Argument] = []
        try:
            recorded = self._arguments(args, tensors)
            named = kwargs
            if kwargs:
                named = dict(zip(kwargs, self._arguments(kwargs.values(), tensors), strict=True))
        except _Unrecordable:
            return self._run_unrecorded(operator, args, kwargs)
        operation = Operation(operator, recorded, named, [argument[0] for argument in tensors])
        first = tensors[0][1] if tensors else None
        if operator.is_random:
            generators = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)]
            device = kwargs.get("device") or (torch.device("cpu") if first is None else first.device)
            operation.random = RandomState(generators[0] if generators else None, device)
        elif operator.has_switches and first is not None:
            operation.settings = switches_for(operator, first)
        if first is not None and first.is_cpu:
            operation.threads = get_num_threads()
        self.policy.before(operation)
        overwritten = self._prepare_writes(tensors, written) if written else ()
        result = operator.function(*args, **kwargs)
        largest = 0
        for read, tensor, _ in tensors:
            nbytes = tensor.nbytes
            if nbytes > largest:
                largest = nbytes
            # Many kernels ask for write access to what they only read, which disarms the write detector.
            if type(read.source) is Value and not is_unwritten(tensor):
                _arm(tensor)
        for read, tensor, slot in overwritten:
            slot.value = operation.makes(read, slot.nbytes, self.sources.segmenter.segment)
            self.policy.made(operation, read, slot, tensor)
        if type(result) is Tensor:
            self._adopt(operation, 0, result, tensors, largest)
        else:
            for index, item in enumerate(flatten(result)):
                if type(item) is Tensor:
                    largest = max(largest, self._adopt(operation, index, item, tensors, largest))
        return result

    def _arguments(self, arguments: Iterable[Any], tensors: list[_Argument]) -> list[Any]:
        """Return the arguments with a `Read` in place of each tensor, and append those to `tensors`."""
        recorded = []
        for argument in arguments:
            if type(argument) not in _SCALARS and isinstance(argument, Tensor):
                if (storage := plain_storage(argument)) is None:
                    raise _Unrecordable
                read = Read(self.sources.source(argument, storage), geometry_of(argument))
                tensors.append((read, argument, storage))
                argument = read
            elif type(argument) is list:
                argument = self._arguments(argument, tensors)
            recorded.append(argument)
        return recorded

    def _prepare_writes(
        self, tensors: list[_Argument], written: Sequence[Tensor]
    ) -> list[tuple[Read, Tensor, Slot]]:
        overwritten = []
        for read, tensor, storage in tensors:
            if any(tensor is other for other in written):
                read.is_written = True
                protect(storage)
                if isinstance(read.source, Value):
                    read.source.storage = None
                    overwritten.append((read, tensor, self.sources.slots[id(storage)]))
        return overwritten

    def _adopt(
        self, operation: Operation, index: int, result: Tensor, tensors: list[_Argument], largest: int
    ) -> int:
        """Give a result a recipe if it is worth one. Returns its bytes."""
        if (storage := plain_storage(result)) is None:
            return 0
        nbytes = storage.nbytes()
        # A scalar gets no recipe, or a logged loss would pin its batch.
        if nbytes * _SLIGHT <= largest or nbytes <= result.itemsize:
            return nbytes
        for read, tensor, other in tensors:
            if other is storage or ("device" in operation.kwargs and tensor.device != result.device):
                return nbytes
            source = read.source
            if type(source) is Input and source.credit >= nbytes:
                source.credit -= nbytes
                return nbytes
        if _arm(result):
            value = operation.makes(index, nbytes, self.sources.segmenter.segment)
            slot = self.sources.follow(value, storage)
            self.policy.made(operation, index, slot, result)
        return nbytes

    def _run_unrecorded(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        written = written_by(operator, args, kwargs)
        slots = self.sources.slots
        if operator.name in PRODUCTS and not (is_forward_ad_enabled() or torch.is_inference_mode_enabled()):
            self.policy.hidden_products[next_number()] += 1  # A Function makes no node inside.
        # Collectives write to their arguments, later, and their schemas do not say so.
        writes_all = operator.is_foreign and operator.name[-1] == "_"
        armed = []
        for tensor in flatten([*args, *kwargs.values()]):
            if (storage := any_storage(tensor)) is None:  # A write through a subclass counts too.
                continue
            is_written = writes_all or any(tensor is other for other in written)
            slot = slots.get(id(storage))
            if slot is not None and (is_written or operator.is_foreign):
                self.sources.release(slot, storage)
            elif slot is not None and is_unwritten(tensor):
                armed.append((tensor, id(storage)))
            if is_written:
                protect(storage)
        self.policy.before(None)
        result = operator.function(*args, **kwargs)
        for tensor, key in armed:
            if key in slots and not is_unwritten(tensor):
                _arm(tensor)
        return result


def _arm(tensor: Tensor) -> bool:
    """Arm the write detector. Return False for memory that another library owns, where it cannot be."""
    with NoDispatch():
        return not can_detect_writes(tensor) or arm_write_detector(tensor)

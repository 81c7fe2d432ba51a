"""Keeping a random mask as one bit an element. Drawing it again would cost more than a matrix product."""

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from torchdebug._torch_private.operators import Operator
from torchdebug.recompute.kept import Geometry, geometry_of, view
from torchdebug.recompute.recipes import Operation, Read, Value
from torchdebug.recompute.saved import Slot


def is_mask(operation: Operation, slot: Slot, tensor: Tensor) -> bool:
    """Return whether this is a CPU dropout mask that fills its storage, with more than a byte an element."""
    if operation.operator.name != "bernoulli_" or not tensor.is_cpu:
        return False
    return tensor.nbytes == slot.nbytes and tensor.nbytes > tensor.numel()


def route_through_bits(slot: Slot, mask: Value, tensor: Tensor) -> tuple[Value, UntypedStorage]:
    """Make the slot's recipe unpack the mask from its bits, and return those. They have a recipe too."""
    flat: Geometry = (tensor.dtype, torch.Size([tensor.numel()]), (1,), 0)
    bits = _pack(view(tensor.untyped_storage(), flat))
    packed = _derive(_PACK, mask, flat, bits.nbytes)
    packed.cost = mask.cost
    slot.value = _derive(_UNPACK, packed, geometry_of(bits), slot.nbytes, tensor.numel(), tensor.dtype)
    return packed, bits.untyped_storage()


def _derive(operator: Operator, source: Value, geometry: Geometry, nbytes: int, *args: object) -> Value:
    source.readers += 1
    read = Read(source, geometry)
    return Operation(operator, [read, *args], {}, [read]).makes(0, nbytes, source.segment)


def _pack(mask: Tensor) -> Tensor:
    return torch.from_numpy(np.packbits(mask.bool().numpy())).clone()


def _unpack(bits: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.unpackbits(bits.numpy(), count=count)).to(dtype, copy=True)


_PACK = Operator(_pack, "pack")
_UNPACK = Operator(_unpack, "unpack")

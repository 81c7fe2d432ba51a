"""What a scope hands to autograd in place of each tensor that it saves."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchdebug._torch_private.autograd import Hooks
from torchdebug._torch_private.compiler import never_compiled
from torchdebug._torch_private.dispatch import has_own_dispatch
from torchdebug._torch_private.graph import Packed, yield_to_reader
from torchdebug._torch_private.sharing import NoDispatch, base_of, drop_storage, strong, version
from torchdebug._torch_private.transforms import is_replay_observed, privately
from torchdebug.recompute.kept import Geometry, Kept, as_bytes, geometry_of
from torchdebug.recompute.kept import view as view_of
from torchdebug.recompute.recipes import Value, compute, held_by

PLAIN_TYPES = {Tensor, torch.nn.Parameter}


def plain_storage(tensor: Tensor) -> UntypedStorage | None:
    """The storage of an ordinary dense tensor. Anything else cannot be rebuilt from its bytes."""
    if type(tensor) not in PLAIN_TYPES or tensor.layout is not torch.strided:
        return None
    if tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_conj() or tensor.is_neg():
        return None
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # A tensor inside a torch.func transform.
        return None


class Slot:
    """A storage that a scope made. Like autograd, a saved tensor sees whatever was last written to it."""

    __slots__ = ("__weakref__", "is_saved", "nbytes", "on_read", "pinned", "reference", "value")

    def __init__(self, value: Value, reference: "weakref.ref[UntypedStorage]") -> None:
        self.value: Value | None = value
        self.reference = reference
        self.nbytes = value.nbytes
        self.is_saved = False
        self.pinned: Kept | None = None
        self.on_read: Callable[[], None] | None = None

    def pin(self, storage: UntypedStorage) -> None:
        """Give up recomputing this result. If autograd has saved it, keep its storage instead."""
        if self.value is not None and self.value.operation is not None:
            self.value.storage = None
        self.value = None
        if self.is_saved:
            self.pinned = Kept(storage, (0, self.nbytes))

    def read(self, geometry: Geometry) -> Tensor:
        if self.on_read is not None:
            self.on_read()
        if self.pinned is not None:
            return self.pinned.read(geometry)
        if (storage := strong(self.reference)) is not None:
            return view_of(storage, geometry)
        assert self.value is not None
        return compute(self.value, geometry)


class Saved(Packed):
    """What autograd holds in place of a saved tensor: the slot to recompute it from, or else the tensor.

    Any saved-tensor hook turns autograd's check for in-place writes off, so the check is made here.
    """

    __slots__ = ("__weakref__", "geometry", "origin", "source", "version", "version_source")

    def __init__(self, tensor: Tensor, slot: Slot | None) -> None:
        self.version = version(tensor)
        self.origin = type(tensor.grad_fn), tensor.output_nr  # For the error after an in-place write.
        self.source = slot
        self.geometry: Geometry | None = None
        if slot is None and base_of(tensor).is_leaf:
            self.version_source = tensor
            return
        needs_dispatch = slot is None and has_own_dispatch(tensor)
        with nullcontext() if needs_dispatch else NoDispatch():
            self.version_source = tensor.detach()  # Undetached, a node's own result would form a cycle.
        if slot is not None:
            self.geometry = geometry_of(tensor)
            drop_storage(self.version_source)

    def read(self) -> Tensor:
        if problem := self.problem():
            raise RuntimeError(problem)
        if self.source is None or self.geometry is None:
            return self.version_source
        if is_replay_observed():
            with privately():
                return self.source.read(self.geometry)
        return self.source.read(self.geometry)

    def held(self) -> Iterator[Tensor]:
        slot = self.source
        if slot is not None and slot.pinned is not None:
            yield as_bytes(slot.pinned.storage)
        elif slot is not None and slot.value is not None:
            yield from map(as_bytes, held_by(slot.value))
        else:
            yield self.version_source

    def stands_for(self) -> tuple[int, int]:
        if self.source is not None:
            return id(self.source), self.source.nbytes
        storage = plain_storage(self.version_source)
        if storage is None or lies_in_parameter(self.version_source):
            return id(storage), 0
        return id(storage), storage.nbytes()

    def problem(self) -> str | None:
        if (now := version(self.version_source)) == self.version:
            return None
        dtype, shape, *_ = self.geometry or (self.version_source.dtype, self.version_source.shape)
        node, output = self.origin
        with NoDispatch():
            kind = torch.empty(0, dtype=dtype, device=self.version_source.device).type()
        origin = "" if node is type(None) else f", which is output {output} of {node.__name__},"
        return (
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"[{kind} {list(shape)}]{origin} is at version {now}; expected version {self.version} instead. "
            "Hint: enable anomaly detection to find the operation that failed to compute its gradient, with "
            "torch.autograd.set_detect_anomaly(True)."
        )


def lies_in_parameter(tensor: Tensor) -> bool:
    return isinstance(base_of(tensor), torch.nn.Parameter)


def pack_other(tensor: Tensor, below: Hooks | None) -> Any:
    """Pack a tensor that the scope did not make, with the hooks that were active before ours, if any."""
    if below is None:
        return Saved(tensor, None)
    their_pack, their_unpack = below
    return their_unpack, their_pack(tensor)


@never_compiled
def unpack(packed: Any) -> Any:
    if type(packed) is tuple:
        their_unpack, theirs = packed
        return their_unpack(theirs)
    yield_to_reader(packed)
    return packed.read()

"""The memory that a checkpoint scope keeps for backward, and the checks that it has not changed by then."""

import ctypes
import weakref
import zlib
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from torchdebug._torch_private.autograd import NOT_IN_BACKWARD, backward_id
from torchdebug._torch_private.sharing import NoDispatch, alias, base_of, drop_storage, new_empty, version
from torchdebug._util.sizes import KIB
from torchdebug._util.tensor_info import TensorInfo

Geometry: TypeAlias = tuple[torch.dtype, torch.Size, tuple[int, ...], int]
Span: TypeAlias = tuple[int, int]

SMALL_INPUT = 64 * KIB  # An input up to this size is always worth copying.
# Kernels are chosen by alignment, and different kernels round differently.
_ALIGNMENT = 256
_CHECKSUM_BLOCK = 1024
_CHECKSUM_AT_ONCE = 8 * 1024


def geometry_of(tensor: Tensor) -> Geometry:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()  # type: ignore[return-value]


def span_of(tensor: Tensor, storage: UntypedStorage) -> Span:
    """The bytes of its storage that `tensor` lies in: a batch can be a slice of a whole data set."""
    size = storage.nbytes()
    if size <= tensor.nbytes:
        return 0, size
    if not tensor.numel():
        return 0, 0
    first = int(tensor.storage_offset())
    extent = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = first * tensor.itemsize // _ALIGNMENT * _ALIGNMENT
    return start, (first + extent + 1) * tensor.itemsize


def view(storage: UntypedStorage, geometry: Geometry, start: int = 0) -> Tensor:
    """A tensor on `storage`, whose first byte was byte `start` of the storage that `geometry` describes."""
    dtype, shape, strides, offset = geometry
    offset -= start // dtype.itemsize
    with NoDispatch():
        return new_empty(storage.device, dtype).set_(storage, offset, shape, strides)


def as_bytes(storage: UntypedStorage, span: Span | None = None) -> Tensor:
    start, stop = span or (0, storage.nbytes())
    return view(storage, (torch.uint8, torch.Size([stop - start]), (1,), start))


class Kept:
    """A range of a storage's bytes. It refers to the original storage until `copy` is called."""

    __slots__ = ("__weakref__", "is_copy", "span", "storage")

    def __init__(self, storage: UntypedStorage, span: Span) -> None:
        self.storage = storage
        self.span = span
        self.is_copy = False

    @property
    def nbytes(self) -> int:
        return self.span[1] - self.span[0]

    def copy(self) -> None:
        if not self.is_copy:
            self.storage = self._bytes().clone().untyped_storage()
            self.is_copy = True

    def read(self, geometry: Geometry, *, writable: bool = False) -> Tensor:
        if writable:
            return view(self._bytes().clone().untyped_storage(), geometry, self.span[0])
        return view(self.storage, geometry, self.span[0] if self.is_copy else 0)

    def _bytes(self) -> Tensor:
        return as_bytes(self.storage, None if self.is_copy else self.span)


class Input(Kept):
    """A stored tensor that a replay reads. `protect` must precede a write to it, or else `read` raises."""

    __slots__ = (
        *("checked_in", "checksum", "credit", "detach", "is_data", "is_parameter", "is_saved"),
        *("key", "version", "version_source"),
    )

    def __init__(self, tensor: Tensor, storage: UntypedStorage, span: Span) -> None:
        super().__init__(storage, span)
        base = base_of(tensor)
        # Holding a tensor that has a graph would close a cycle through C++, which nothing collects.
        self.version_source = base if base.is_leaf else drop_storage(alias(tensor))
        self.version = version(tensor)
        self.is_parameter = isinstance(base, Parameter)
        self.is_data = not (self.is_parameter or tensor.requires_grad)
        """Whether it is a batch or a buffer. Programs refill those, even through NumPy or a raw pointer."""
        self.is_saved = False
        self.credit = 0
        """How many more bytes of results made from it are stored, as that is cheaper than copying it."""
        self.detach: Callable[[Input], None] = Input.copy
        """What `protect` calls, so that no replay needs the original any more."""
        self.checksum = _checksum(storage, span) if tensor.is_cpu else None
        self.checked_in = NOT_IN_BACKWARD
        self.key = id(storage)
        _inputs.setdefault(self.key, {})[id(self)] = weakref.ref(self)

    def __del__(self) -> None:
        if _inputs is not None and hasattr(self, "key"):  # Globals are None while the interpreter exits.
            self._unregister()

    def copy(self) -> None:
        if self.is_intact():  # A copy would hide a change that has already happened.
            super().copy()
            self._unregister()
            self.version_source = as_bytes(self.storage)  # The old one may keep the original alive.

    def is_intact(self) -> bool:
        if self.is_copy:
            return True
        if self.storage.nbytes() < self.span[1]:
            return False
        if self.checksum is None:  # On a device, comparing contents would make the host wait.
            return version(self.version_source) == self.version
        return _checksum(self.storage, self.span) == self.checksum

    def read(self, geometry: Geometry, *, writable: bool = False) -> Tensor:
        now = backward_id()
        if now != self.checked_in or now == NOT_IN_BACKWARD:  # One check is enough for each backward.
            if not self.is_intact():
                raise RuntimeError(_changed(self, geometry))
            self.checked_in = now
        return super().read(geometry, writable=writable)

    def _unregister(self) -> None:
        readers = _inputs.get(self.key, {})
        if readers.pop(id(self), None) and not readers:
            del _inputs[self.key]


# By the id of their storage, across all scopes: a later forward pass may write what an earlier one read.
_inputs: "dict[int, dict[int, weakref.ref[Input]]]" = {}


def protect(storage: UntypedStorage, *, unless_saved: bool = False) -> None:
    """Call this before `storage` is written, so that every replay that would read it can do without it.

    `unless_saved` skips inputs that autograd saved itself, as plain backward would refuse the write too.
    """
    for reference in list(_inputs.get(id(storage), {}).values()):
        held = reference()
        if held is not None and not (unless_saved and held.is_saved):
            held.detach(held)


def protect_all(room: int) -> None:
    """Make every replay do without its inputs, unless copies of them would take more than `room` bytes."""
    inputs = [reference() for readers in _inputs.values() for reference in readers.values()]
    inputs_alive = [held for held in inputs if held is not None]
    if sum(held.nbytes for held in inputs_alive) <= room:
        for held in inputs_alive:
            held.detach(held)


def any_inputs() -> bool:
    return bool(_inputs)


def _checksum(storage: UntypedStorage, span: Span) -> int:
    address = storage.data_ptr() + span[0]
    size = span[1] - span[0]
    if size <= _CHECKSUM_AT_ONCE:
        return hash(ctypes.string_at(address, size)) if size else 0
    # Summing blocks runs at the speed of memory, ten times that of a CRC; the CRC keeps their order.
    blocks, rest = divmod(size, _CHECKSUM_BLOCK)
    words = np.frombuffer(memoryview((ctypes.c_char * (size - rest)).from_address(address)), np.uint64)
    sums = words.reshape(blocks, -1).sum(axis=1)
    return zlib.crc32(sums.data, zlib.crc32(ctypes.string_at(address + size - rest, rest)))


def _changed(held: Input, geometry: Geometry) -> str:
    dtype = str(geometry[0]).removeprefix("torch.")
    tensor = TensorInfo(dtype, tuple(geometry[1]), str(held.storage.device), held.nbytes)
    return (
        f"{'A parameter' if held.is_parameter else 'A tensor'}, {tensor}, was modified in place after a "
        "gradient checkpoint scope read it, so backward cannot recompute what was made from it. Change a "
        "clone of it, change it after backward, or turn checkpointing off (--checkpoint off)."
    )

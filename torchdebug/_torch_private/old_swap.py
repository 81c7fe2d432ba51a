"""`UntypedStorage._swap_data_ptr_` for torch 2.8 to 2.11, which lack it.

In those releases, whose layout can no longer change, a `StorageImpl` starts with its vtable and reference
counts. The 56 bytes after those say which memory it owns: the `DataPtr`, the size, the flags and the
allocator. Torch 2.12's own method exchanges the same fields.
"""

import ctypes
from typing import Any

import torch
from torch import UntypedStorage

VERSIONS = {(2, 8), (2, 9), (2, 10), (2, 11)}

_START = 16
_LENGTH = 56
_SIZE_AT = 48


def swap_memory(storage: UntypedStorage, other: UntypedStorage) -> None:
    """Raises `RuntimeError`, with nothing written, if either storage is not laid out as expected."""
    ours = _fields(storage)
    theirs = _fields(other)
    # One statement, in which Python looks for no interrupt: half an exchange would free memory twice.
    ours.raw, theirs.raw = theirs.raw, ours.raw


def is_proven() -> bool:
    """Try it on two throwaway storages, of which only one can be resized, and back again."""
    owned = torch.tensor([1, 2, 3], dtype=torch.uint8, device="cpu")
    borrowed = torch.frombuffer(bytearray([7, 8, 9]), dtype=torch.uint8)
    first = owned.untyped_storage()
    second = borrowed.untyped_storage()
    try:
        swap_memory(first, second)
    except RuntimeError:
        return False
    seen = first.tolist(), first.resizable(), second.tolist(), second.resizable()
    swap_memory(first, second)
    return seen == ([7, 8, 9], False, [1, 2, 3], True) and owned.tolist() == [1, 2, 3]


def _fields(storage: Any) -> "ctypes.Array[ctypes.c_char]":
    address = storage.data_ptr()  # This also ends any copy-on-write.
    found = [ctypes.c_size_t.from_address(storage._cdata + offset).value for offset in (_START, _SIZE_AT)]
    if found != [address, storage.nbytes()]:
        raise RuntimeError("this build of torch lays a storage out differently")
    return (ctypes.c_char * _LENGTH).from_address(storage._cdata + _START)

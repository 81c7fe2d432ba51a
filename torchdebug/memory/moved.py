"""Moves a storage's bytes to the host and back, in place.

Note [Moved storages]

- A moved storage keeps its identity, device, size and views. Only its pointer changes: to pinned host memory
  for a GPU, and to a temporary mapped file for the CPU.
- That pointer is valid, so whatever reads or writes it without moving it back first is slow, and not wrong.
- The old pointer is not valid. So nothing may be using the storage, or have kept its address.
- The host memory lives as long as the storage, which may outlive a run. That is why the table here is global.
- A moved storage cannot be resized, and writes to it cannot be detected.
"""

import ctypes
import os
import tempfile
import weakref
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import UntypedStorage

from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.pointers import release_pinned_cache, seen_from, swap_memory


class _Moved(NamedTuple):
    storage: "weakref.ref[UntypedStorage]"
    host: UntypedStorage | None
    device: torch.device
    nbytes: int


MOVED: dict[int, _Moved] = {}
"""By the id of the storage."""


def moved_storages() -> list[UntypedStorage]:
    storages = [entry.storage() for entry in list(MOVED.values())]
    return [storage for storage in storages if storage is not None]


def moved_bytes() -> int:
    return sum(entry.nbytes for entry in list(MOVED.values()))


def host_bytes() -> int:
    """Return what the moved storages take on the host."""
    return sum(size_on_host(entry.nbytes, entry.device) for entry in list(MOVED.values()))


def size_on_host(nbytes: int, device: torch.device) -> int:
    """Torch rounds pinned memory up to a power of two."""
    return nbytes if device.type == "cpu" else 1 << (nbytes - 1).bit_length()


def is_movable(storage: UntypedStorage) -> bool:
    """Return False if the storage is moved already, or if NumPy or another process shares its memory."""
    return storage.resizable() and not (storage.device.type == "cpu" and storage.is_shared())


def move_to_host(storage: UntypedStorage) -> None:
    """Raises `OSError` or `RuntimeError`, with the storage unchanged, if the host has no room."""
    host = None
    key = id(storage)
    with unobserved():
        if storage.device.type == "cpu":
            replacement = _mapped_copy(storage)
        else:
            size = storage.nbytes()
            host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).untyped_storage()
            replacement = seen_from(storage.device, host.copy_(storage))
        reference = weakref.ref(storage, partial(_forget, key))
        MOVED[key] = _Moved(reference, host, storage.device, storage.nbytes())
        swap_memory(storage, replacement)


def move_back(storage: UntypedStorage) -> None:
    """Raises the allocator's error, with the storage unchanged, if the device has no room."""
    # Outside `unobserved`, so that a limit on the CPU holds for it.
    room = torch.empty(storage.nbytes(), dtype=torch.uint8, device=storage.device).untyped_storage()
    with unobserved():
        host = MOVED[id(storage)].host
        swap_memory(storage, room.copy_(storage if host is None else host))
    del MOVED[id(storage)]


def release_host_cache(above: int = 0) -> None:
    """Give back the pinned memory that torch keeps for reuse, if it holds more than `above` bytes in all."""
    if torch.cuda.is_initialized() and torch.cuda.host_memory_stats()["allocated_bytes.current"] > above:
        release_pinned_cache()


def _forget(key: int, reference: object) -> None:
    """Drop a freed storage's entry, once no kernel can be using its pinned memory, which torch reuses."""
    entry = MOVED.pop(key, None)
    if entry is not None and entry.host is not None:
        with suppress(RuntimeError):  # A broken device, or a forked process.
            torch.cuda.synchronize(entry.device)


def _mapped_copy(storage: UntypedStorage) -> UntypedStorage:
    descriptor, path = tempfile.mkstemp(prefix="torchdebug-")
    try:
        # Written and not mapped, so that a full disk is an error and not a signal.
        with open(descriptor, "wb") as file:
            file.write((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
        mapped: Any = UntypedStorage.from_file(path, False, storage.nbytes())
        return cast(UntypedStorage, mapped[:])  # Torch would take the whole for shared memory.
    finally:
        with suppress(OSError):  # Windows keeps a file that is mapped.
            os.unlink(path)

"""Giving a storage other memory, while every tensor on it stays as it is."""

import torch
from torch import UntypedStorage

from torchdebug._torch_private import private

MOVING = "Moving tensors to the host"

swap_memory = private("torch:UntypedStorage._swap_data_ptr_", MOVING)
_from_pointer = private("torch._C:_construct_storage_from_data_pointer", MOVING)
release_pinned_cache = private("torch._C:_host_emptyCache", MOVING) if torch.version.cuda else lambda: None


def seen_from(device: torch.device, pinned: UntypedStorage) -> UntypedStorage:
    """Return a storage of `device` on pinned host memory, which a GPU can address. It does not own it."""
    storage: UntypedStorage = _from_pointer(pinned.data_ptr(), device, pinned.nbytes())
    return storage

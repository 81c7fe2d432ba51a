"""Storages: who uses one, and whether anything wrote to it without going through the dispatcher.

Note [The write detector]

A version counter misses writes through `.data`, NumPy and raw pointers. The write detector sees them by
means of torch's copy-on-write flag. A lazy clone that is dropped at once leaves its source flagged. Any
request for a writable pointer clears the flag, and copies nothing, since the storage has one owner again.

- A cleared flag means "may have been written". Many kernels ask for write access to what they only read.
- A set flag does not rule out CUDA's foreach and fused kernels, which write through a const pointer, and of
  which some bump no version either. A caller must see those operators itself, or assume that they ran.
- The flag belongs to the storage, so it covers every view.
- Whoever arms the detector disarms it. `resize_` and `record_stream` go wrong on a flagged storage.
"""

import sys
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchdebug._torch_private import private, unavailable

CHECKPOINTING = "Checkpointing"
ROLLBACK = "Rolling a step back"

for _feature in (CHECKPOINTING, ROLLBACK):
    private("torch:Tensor._version", _feature)
    private("torch:Tensor._base", _feature)

NoDispatch: Any = private("torch._C:_DisableTorchDispatch", CHECKPOINTING)
if unavailable(CHECKPOINTING):  # Rollback uses it too, and can do without.
    NoDispatch = nullcontext
_use_count = private("torch._C:_storage_Use_Count", CHECKPOINTING)
_ExcludeKey = private("torch._C:_SetExcludeDispatchKeyGuard", CHECKPOINTING)
_VIEW_KEY = private("torch._C:DispatchKey.ADInplaceOrView", CHECKPOINTING)
private("torch:UntypedStorage._cdata", CHECKPOINTING)

_lazy_clone = private("torch:_lazy_clone", CHECKPOINTING)
is_unwritten: Callable[[Tensor], bool] = private("torch._C:_is_cow_tensor", CHECKPOINTING)

_HAS_WRITE_DETECTOR = not unavailable(CHECKPOINTING)
_NOTHING = torch.empty(0, device="cpu")


def can_detect_writes(tensor: Tensor) -> bool:
    return _HAS_WRITE_DETECTOR and (tensor.is_cpu or tensor.is_cuda)


def arm_write_detector(tensor: Tensor) -> bool:
    """Return False for memory that torch's allocator does not own, which then counts as written."""
    try:
        _lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def disarm_write_detector(storage: UntypedStorage) -> None:
    """Clear the copy-on-write flag, by asking for a writable pointer."""
    storage.data_ptr()


def strong(reference: "weakref.ref[UntypedStorage]") -> UntypedStorage | None:
    """Follow a weak reference. On torch 2.8 the result does not own its storage until told to."""
    storage = reference()
    if storage is not None and hasattr(storage, "_fix_weakref"):
        # There it outlives its memory while torch has a weak reference too, as for a worker's batch.
        if not _use_count(storage._cdata):
            return None
        storage._fix_weakref()
    return storage


def is_in_use(storage: UntypedStorage) -> bool:
    """Whether any tensor lies on `storage`; the Python object itself counts as one user."""
    return bool(_use_count(storage._cdata) > 1)


def references_to_storage(tensor: Tensor) -> tuple[int, int]:
    """Count the references to a tensor's storage from C++ and from Python, this call's own included."""
    count = torch._C._storage_Use_Count  # Each caller probes for it, under the name of its own feature.
    # The storage is in no variable, of which a debugger might have a copy.
    return count(tensor.untyped_storage()._cdata), sys.getrefcount(tensor.untyped_storage())


def any_storage(value: object) -> UntypedStorage | None:
    """Return the storage of a dense tensor of any subclass, and None for anything else."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return None
    try:
        return value.untyped_storage()
    except RuntimeError:  # Inside a torch.func transform.
        return None


def version(tensor: Tensor) -> int:
    return getattr(tensor, "_version", 0)


def base_of(tensor: Tensor) -> Tensor:
    base: Tensor | None = getattr(tensor, "_base", None)
    return tensor if base is None else base


def alias(tensor: Tensor) -> Tensor:
    """A detached tensor with the same version counter, even from inside a dispatch mode."""
    with NoDispatch(), _ExcludeKey(_VIEW_KEY, False):
        return tensor.detach()


def drop_storage(detached: Tensor) -> Tensor:
    """Let go of a detached tensor's storage. It still follows the version counter."""
    DATA.__set__(detached, _NOTHING if detached.is_cpu else _nothing_on(detached.device))
    return detached


def new_empty(device: torch.device, dtype: torch.dtype) -> Tensor:
    """A tensor to call `set_` on, with a version counter of its own, in a third of `torch.empty`'s time."""
    empty: Tensor = DATA.__get__(_nothing_on(device, dtype))
    return empty


@cache
def _nothing_on(device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    with NoDispatch(), torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)


DATA: Any = Tensor.data

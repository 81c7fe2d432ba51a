"""Giving a storage other memory, while every tensor on it stays as it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchdebug._torch_private import old_swap, patches, private, unavailable
from torchdebug._torch_private.dispatch import unobserved

MOVING = "Moving tensors to the host"

private("torch:UntypedStorage._cdata", MOVING)
_from_pointer = private("torch._C:_construct_storage_from_data_pointer", MOVING)
_use_count = private("torch:Tensor._use_count", MOVING)
release_pinned_cache = private("torch._C:_host_emptyCache", MOVING) if torch.version.cuda else lambda: None


def _find_swap() -> Callable[[UntypedStorage, UntypedStorage], None]:
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    if release in old_swap.VERSIONS and not unavailable(MOVING):
        with unobserved():
            if old_swap.is_proven():
                return old_swap.swap_memory
    swap: Callable[..., None] = private("torch:UntypedStorage._swap_data_ptr_", MOVING)
    return swap


swap_memory = _find_swap()


def seen_from(device: torch.device, pinned: UntypedStorage) -> UntypedStorage:
    """Return a storage of `device` on pinned host memory, which a GPU can address. It does not own it."""
    storage: UntypedStorage = _from_pointer(pinned.data_ptr(), device, pinned.nbytes())
    return storage


def is_held_outside_python(tensor: Tensor) -> bool:
    """Return whether C++ holds the tensor too, as a DLPack capsule does, and also a view or a graph."""
    return bool(_use_count(tensor) > 1)


@contextmanager
def watching_exports(before: Callable[[Tensor], None]) -> Iterator[None]:
    """Hear of each tensor whose address is about to be handed to another library, such as CuPy or JAX."""

    def export(original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        before(tensor)
        return original(tensor, *args, **kwargs)

    with (
        patches.DLPACK.wrapped(export),
        patches.TO_DLPACK.wrapped(export),
        patches.CUDA_ARRAY_INTERFACE.replaced(lambda original: property(partial(export, original.fget))),
    ):
        yield

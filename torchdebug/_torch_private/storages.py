"""The memory behind a tensor of any layout, and what else the tensor keeps alive."""

from typing import Any

import torch
from torch.autograd.graph import Node

from torchdebug._torch_private import goes_without, private, unavailable
from torchdebug._torch_private.dispatch import has_own_dispatch, unobserved, without_overrides

SPARSE = "Measuring sparse tensors"
_VIEWS = "Following a view to its base"

private("torch:Tensor._base", _VIEWS)
_BY_COORDINATE = (private("torch:Tensor._indices", SPARSE), private("torch:Tensor._values", SPARSE))
_BY_ROW = (torch.Tensor.crow_indices, torch.Tensor.col_indices, torch.Tensor.values)
_BY_COLUMN = (torch.Tensor.ccol_indices, torch.Tensor.row_indices, torch.Tensor.values)
_SPARSE_PARTS = {
    torch.sparse_coo: () if unavailable(SPARSE) else _BY_COORDINATE,
    torch.sparse_csr: _BY_ROW,
    torch.sparse_bsr: _BY_ROW,
    torch.sparse_csc: _BY_COLUMN,
    torch.sparse_bsc: _BY_COLUMN,
}


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """Return a tensor's storages; a wrapper such as DTensor has none. Call it inside `without_overrides`."""
    try:
        storage = torch.Tensor.untyped_storage(tensor)
    except RuntimeError:  # Sparse, opaque, or inside a torch.func transform.
        return _sparse_storages(tensor)
    return [storage] if has_memory(storage) else []


def has_memory(storage: torch.UntypedStorage) -> bool:
    """False for what is empty, on the meta device, or the placeholder of a wrapper."""
    try:
        return storage.device.type != "meta" and storage.data_ptr() != 0
    except RuntimeError:
        return False


def viewed_bytes(tensor: torch.Tensor) -> int:
    """The size of the elements that `tensor` shows, which may be a small part of its storage."""
    return torch.Tensor.numel(tensor) * torch.Tensor.element_size(tensor)


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return `tensor.grad`, without the warning that torch gives for a tensor that is not a leaf."""
    with without_overrides():
        keeps_one = field_of(tensor, "is_leaf") or field_of(tensor, "retains_grad")
        gradient: torch.Tensor | None = field_of(tensor, "grad") if keeps_one else None
    return gradient


def graph_of(tensor: torch.Tensor) -> Node | None:
    """The node that `tensor` keeps alive. A view made under `no_grad` keeps that of its base."""
    node: Node | None = field_of(tensor, "grad_fn")
    if node is not None or goes_without(_VIEWS, "A graph that only a view holds is not found."):
        return node
    base = field_of(tensor, "_base")
    return None if base is None else graph_of(base)


def field_of(tensor: torch.Tensor, name: str) -> Any:
    """An attribute read through the base class, past a subclass's properties and `__getattribute__`.

    None where torch refuses: for the `grad_fn` of a view whose base was changed in a way that autograd
    forbids, and on torch 2.8 for the empty shell that a collected parameter can leave behind.
    """
    try:
        return getattr(torch.Tensor, name).__get__(tensor)
    except RuntimeError:
        return None


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return a sparse tensor's indices and, last, its values. For any other layout the list is empty."""
    with unobserved():
        return [part(tensor) for part in _SPARSE_PARTS.get(field_of(tensor, "layout"), ())]


def _sparse_storages(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    if has_own_dispatch(tensor):
        return []
    return [storage for part in sparse_parts(tensor) for storage in storages_of(part)]

"""Describing any tensor without running a user's code or making a large allocation."""

import math
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch

from torchdebug._torch_private.dispatch import has_own_dispatch, unobserved, without_overrides
from torchdebug._torch_private.storages import sparse_parts
from torchdebug._util.tensor_info import TensorInfo, Values

_CHUNK = 2**18
MOST_ELEMENTS_READ = 2**24


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Like `isinstance(value, Tensor)`, but without asking a proxy for `__class__`, which runs its code."""
    return issubclass(type(value), torch.Tensor)


def describe_tensor(tensor: torch.Tensor, *, values: bool = False) -> TensorInfo:
    """Return a tensor's metadata. Only with `values` is its data read, for the range, where it can be."""
    with without_overrides():
        return TensorInfo(
            dtype=str(tensor.dtype).removeprefix("torch."),
            shape=_shape(tensor),
            device=str(tensor.device),
            nbytes=_nbytes(tensor),
            layout="nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch."),
            requires_grad=tensor.requires_grad,
            grad_fn=_grad_fn_name(tensor),
            values=_values(tensor) if values else None,
        )


def chunks(tensor: torch.Tensor, size: int = _CHUNK) -> Iterator[torch.Tensor]:
    """Views of at most `size` elements that together cover a strided tensor, whatever its strides."""
    if tensor.numel() <= size:
        yield tensor
    elif tensor.numel() // len(tensor) <= size:
        rows = size // (tensor.numel() // len(tensor))
        for start in range(0, len(tensor), rows):
            yield tensor[start : start + rows]
    else:
        for index in range(len(tensor)):
            yield from chunks(tensor[index], size)


def sample_of(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """A view of at most `most` elements, spread evenly over a strided tensor."""
    sizes = list(tensor.shape)
    strides = [1] * len(sizes)
    while math.prod(sizes) > most:
        longest = sizes.index(max(sizes))
        sizes[longest] = (sizes[longest] + 1) // 2
        strides[longest] *= 2
    return tensor[tuple(slice(None, None, stride) for stride in strides)]


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a sparse tensor; a strided one as it is."""
    if tensor.layout is torch.strided:
        return tensor
    return tensor.coalesce().values() if tensor.is_sparse else tensor.values()


def _shape(tensor: torch.Tensor) -> tuple[int | None, ...]:
    def size(dimension: int) -> int | None:
        try:
            length: Any = tensor.size(dimension)
        except RuntimeError:  # Ragged, or a lazy module's parameter.
            return None
        return length if isinstance(length, int) else None

    return tuple(size(dimension) for dimension in range(tensor.dim()))


def _grad_fn_name(tensor: torch.Tensor) -> str | None:
    try:
        return None if tensor.grad_fn is None else tensor.grad_fn.name().rpartition("::")[2]
    except RuntimeError:  # A view whose base was changed in a way that autograd forbids.
        return None


def _nbytes(tensor: torch.Tensor) -> int:
    if "sparse" in str(tensor.layout):
        return sum(part.nbytes for part in sparse_parts(tensor))
    count: Any = tensor.numel()
    return count * tensor.element_size() if isinstance(count, int) else 0


def _values(tensor: torch.Tensor) -> Values | None:
    if tensor.is_meta or tensor.is_nested or has_own_dispatch(tensor):
        return None
    try:
        with unobserved():
            if parts := sparse_parts(tensor):  # Not `stored_values`, as coalescing allocates.
                tensor = parts[-1]
            return _read(tensor) if tensor.numel() else None
    except (RuntimeError, TypeError):  # A full or broken device, or a type without these operations.
        return None


def _read(tensor: torch.Tensor) -> Values:
    """Find the finite range, and count NaNs and infinities, copying one chunk at a time to the host."""
    extremes: list[Any] = []
    nans = 0
    infinities = 0
    for view in chunks(sample_of(tensor, MOST_ELEMENTS_READ)):
        chunk = _comparable(view.cpu())
        low, high = torch.aminmax(chunk)
        if not (low.isfinite() and high.isfinite()):
            nans += int(chunk.isnan().sum())
            infinities += int(chunk.isinf().sum())
            chunk = chunk[chunk.isfinite()]
            if not chunk.numel():
                continue
            low, high = torch.aminmax(chunk)
        extremes += [low.item(), high.item()]
    sampled = tensor.numel() > MOST_ELEMENTS_READ
    return Values(min(extremes, default=None), max(extremes, default=None), nans, infinities, sampled)


def _comparable(chunk: torch.Tensor) -> torch.Tensor:
    """Convert `chunk` to a dtype that `aminmax` accepts."""
    if chunk.is_complex():
        return chunk.abs()
    if chunk.dtype is torch.bool:
        return chunk.byte()
    return chunk.float() if chunk.is_floating_point() and chunk.itemsize == 1 else chunk

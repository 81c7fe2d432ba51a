"""The norm of many gradients, and the shapes of those in a graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.autograd.graph import Node

from torchdebug._torch_private import goes_without, patches, private, unavailable

NORMS = "Recording gradient norms"
SHAPES = "Reading the shapes in a graph"

_get_scale_async = private("torch.amp:GradScaler._get_scale_async", NORMS)
_foreach_norm = private("torch:_foreach_norm", NORMS)
private("torch.nn.utils.clip_grad:_get_total_norm", NORMS)
private("torch._C:_functions.AddBackward0._input_metadata", SHAPES)

_HALF = (torch.float16, torch.bfloat16)


def partial_norms(gradients: Sequence[Tensor]) -> list[Tensor]:
    """Return the 2-norm of the gradients of each device and dtype. The device is not waited for."""
    return [torch.linalg.vector_norm(torch.stack(norms)) for _, norms in _norms_by_group(gradients)]


def norms_of(gradients: Sequence[Tensor]) -> dict[int, Tensor]:
    """Return the 2-norm of each gradient, by the gradient's id. The device is not waited for."""
    groups = _norms_by_group(gradients)
    return {id(each): norm for group, norms in groups for each, norm in zip(group, norms, strict=True)}


def _norms_by_group(gradients: Sequence[Tensor]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    if unavailable(NORMS):
        return
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for gradient in gradients:
        groups.setdefault((gradient.device, gradient.dtype), []).append(gradient)
    for (_, dtype), group in groups.items():
        summed_in = torch.float32 if dtype in _HALF else None
        yield group, _foreach_norm(group, 2, summed_in)


def scale_of(scaler: GradScaler) -> Tensor | None:
    """Return the scaler's factor, if it has one yet. The public `get_scale` would wait for the device."""
    scale: Tensor | None = None if unavailable(NORMS) else _get_scale_async(scaler)
    return scale


def watching_clipping(on_norm: Callable[[Sequence[Tensor], Tensor], None]) -> AbstractContextManager[None]:
    """Hear of each 2-norm that `clip_grad_norm_` computes, under whatever name the user imported it."""
    if goes_without(NORMS, "The records have none."):
        return nullcontext()

    def measure(original: Callable[..., Tensor], tensors: Any, *args: Any, **kwargs: Any) -> Tensor:
        norm = original(tensors, *args, **kwargs)
        if not torch.compiler.is_compiling() and type(tensors) is list and args[:1] == (2,):
            on_norm(tensors, norm)
        return norm

    return patches.TOTAL_NORM.wrapped(measure)


def shape_of(node: Node, output: int = 0) -> tuple[int, ...] | None:
    """Return the shape of a result of the operation that `node` stands for, or None if it is not known."""
    if unavailable(SHAPES):
        return None
    results = node._input_metadata
    if output >= len(results) or results[output].is_nested_tensor:
        return None
    return tuple(results[output].shape)

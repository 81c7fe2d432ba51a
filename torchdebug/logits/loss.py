"""Cross-entropy by chunks of rows.

Torch's loss holds three tensors of the logits' size in backward. This one holds the logits alone, and writes
the gradient over them if nothing else needs them. It has the same bits because:

- Each chunk goes through torch's own loss, under the caller's autocast, and rows do not affect each other.
- A chunk starts at a multiple of 16 rows, so each row keeps the alignment by which kernels split their sums.
- The rows' losses are reduced by the kernel that torch would use. `Tensor.mean` sums in another order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function
from torch.autograd.graph import get_gradient_edge

from torchdebug._torch_private.autograd import keeps_graph
from torchdebug._torch_private.losses import (
    cross_entropy,
    is_sole_owner,
    is_whole_backward,
    nll_loss,
    unwatched_gradient,
)
from torchdebug._torch_private.sharing import alias
from torchdebug._torch_private.transforms import is_transformed, privately
from torchdebug.logits.held import Held, WriteGuard
from torchdebug.logits.upcast import LazyFloat, WithValues

_NO_REDUCTION = 0
_ALIGNMENT = 16
_CHUNKS = 16
# In elements. A device needs larger chunks than the CPU, to be kept busy while Python prepares the next.
_LEAST_ON_CPU = 2**18
_LEAST = 2**23
_MOST = 2**24
_CHUNKS_AT_ONCE = 4
WORKSPACE_SHARE = _CHUNKS_AT_ONCE / _CHUNKS
MOST_WORKSPACE = _CHUNKS_AT_ONCE * _MOST * torch.float32.itemsize
"""The chunks that backward holds at once take that share of the float32 logits, up to this many bytes."""
_FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have "
    "already been freed). Specify retain_graph=True if you need to backward through the graph a second time."
)


def rows_per_chunk(logits: Tensor) -> int:
    least = _LEAST_ON_CPU if logits.is_cpu else _LEAST
    elements = min(max(logits.numel() // _CHUNKS, least), _MOST)
    return max(1, elements // logits.shape[-1] // _ALIGNMENT) * _ALIGNMENT


def bytes_in_loss(logits: Tensor) -> int:
    """Return the size of each copy that torch's loss makes of the logits. Autocast makes them float32."""
    if torch.is_autocast_enabled(logits.device.type):
        return max(logits.nbytes, logits.numel() * torch.float32.itemsize)
    return logits.nbytes


def bytes_spared(logits: Tensor) -> int:
    """Estimate how much less than torch's loss this one holds at its peak."""
    stored = logits.buffer.tensor if type(logits) is LazyFloat else logits
    whole = bytes_in_loss(logits)
    copies = 3 if torch.is_grad_enabled() else 2  # Of the logits, that torch's loss holds at once.
    chunks = _CHUNKS_AT_ONCE if torch.is_grad_enabled() else 2  # That ours holds at once.
    temporaries = chunks * whole * rows_per_chunk(logits) // len(logits)
    return max(0, copies * whole - logits.numel() * stored.itemsize - temporaries)


def chunked_cross_entropy(
    logits: Tensor,
    target: Tensor,
    reduction: int,
    ignore_index: int,
    guard: WriteGuard,
    on_double_backward: Callable[[], None],
) -> Tensor:
    """The loss of contiguous logits of two dimensions, against class indices."""
    # A chunk that is converted by itself starts on a boundary, where a slice of the whole may not.
    if type(logits) is LazyFloat and (logits.is_converted or logits.storage_offset() % _ALIGNMENT):
        logits = logits.as_plain()
    column = ChunkedCrossEntropy.apply(logits, target, ignore_index, guard, on_double_backward)
    return _reduced(column, target, reduction, ignore_index)


def chunked_without_gradient(logits: Tensor, target: Tensor, reduction: int, ignore_index: int) -> Tensor:
    """The same loss for evaluation, where nothing has to be kept for backward."""
    return _reduced(_column(logits, logits.dtype, target, ignore_index), target, reduction, ignore_index)


def _column(stored: Tensor, dtype: torch.dtype, target: Tensor, ignore_index: int) -> Tensor:
    rows = rows_per_chunk(stored)
    losses = [
        cross_entropy(chunk.to(dtype), classes, None, _NO_REDUCTION, ignore_index)
        for chunk, classes in zip(stored.split(rows), target.split(rows), strict=True)
    ]
    return torch.cat(losses).neg().unsqueeze(1)


def _reduced(column: Tensor, target: Tensor, reduction: int, ignore_index: int) -> Tensor:
    # Each row has the one class 0, or -1 if it is ignored.
    loss: Tensor = nll_loss(column, -(target == ignore_index).long(), None, reduction, -1)
    return loss


class ChunkedCrossEntropy(Function):
    """Returns the log-probability of each row's target, as a column."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        ignore_index: int,
        guard: WriteGuard,
        on_double_backward: Callable[[], None],
    ) -> Tensor:
        kind = logits.device.type
        stored = logits.stored() if type(logits) is LazyFloat else logits.detach()
        ctx.autocast = partial(
            torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        )
        ctx.ignore_index = ignore_index
        ctx.on_double_backward = on_double_backward
        # Not saved through autograd, or a checkpoint scope would compute the logits again for no gain.
        ctx.logits = logits
        ctx.held = guard.protect(Held(stored))
        ctx.save_for_backward(target)
        if type(logits) is LazyFloat:
            logits.uses.losses += 1
        return _column(stored, logits.dtype, target, ignore_index)

    @staticmethod
    def backward(ctx: Any, column: Tensor) -> tuple[Tensor | None, ...]:
        (target,) = ctx.saved_tensors
        weights = column.neg().squeeze(1)  # The gradient of each row's loss.
        if ctx.held is None:
            raise RuntimeError(_FREED)
        if torch.is_grad_enabled():
            gradient = _differentiable_gradient(ctx, target, weights)
        elif is_transformed():
            gradient = _whole_gradient(ctx, target, weights)
        else:
            with privately():
                gradient = _gradient(ctx, target, weights)
        return gradient, None, None, None, None


def _gradient(ctx: Any, target: Tensor, weights: Tensor) -> Tensor:
    """Compute the logits' gradient chunk by chunk, in the logits' own memory if nothing else needs that."""
    stored = ctx.held.read()
    dtype = ctx.logits.dtype
    rows = rows_per_chunk(ctx.logits)
    uses = ctx.logits.uses if type(ctx.logits) is LazyFloat else None
    if uses is not None and (uses.has_others or uses.losses > 1 or not is_whole_backward()):
        uses = None  # The gradient must stay in float32. See Note [Lazy upcasts].
    if not keeps_graph():
        ctx.logits = None
        ctx.held = None
    stored = stored.detach()  # A view would keep its base, which would count as another owner.
    wanted = dtype if uses is None else stored.dtype
    is_reusable = wanted is stored.dtype and is_sole_owner(stored)
    gradient = stored if is_reusable else torch.empty_like(stored, dtype=wanted)
    for start in range(0, len(stored), rows):
        span = slice(start, start + rows)
        gradient[span] = _chunk_gradient(ctx, stored[span].to(dtype), target[span], weights[span])
    if uses is None:
        return gradient
    uses.is_rounded = True
    return LazyFloat.of(gradient, uses)


def _chunk_gradient(ctx: Any, chunk: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    leaf = chunk.detach().requires_grad_()
    return unwatched_gradient(_row_losses(ctx, leaf, target), leaf, weights)


def _whole_gradient(ctx: Any, target: Tensor, weights: Tensor) -> Tensor:
    """For a batch of gradients, as from `is_grads_batched`, which cannot be written over the logits."""
    with privately():
        with torch.enable_grad():
            logits = alias(ctx.held.read()).requires_grad_().to(ctx.logits.dtype)
        losses = _row_losses(ctx, logits, target)
        edge = get_gradient_edge(logits)
        del logits
    return unwatched_gradient(losses, edge, weights)


def _differentiable_gradient(ctx: Any, target: Tensor, weights: Tensor) -> Tensor:
    ctx.on_double_backward()
    logits: Tensor = WithValues.apply(ctx.logits, ctx.held.read())
    losses = _row_losses(ctx, logits, target)
    gradient: Tensor = torch.autograd.grad(losses, logits, weights, create_graph=True)[0]
    return gradient


def _row_losses(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
    with torch.enable_grad(), ctx.autocast(cache_enabled=False):
        losses: Tensor = cross_entropy(logits, target, None, _NO_REDUCTION, ctx.ignore_index)
    return losses

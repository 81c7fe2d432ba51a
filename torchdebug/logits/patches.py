"""Decides which calls of `cross_entropy` and `Tensor.float` are given the forms that save memory.

A loss in compiled code or under `torch.utils.checkpoint` is left to torch. Compiled code cannot take a
`LazyFloat`, so one that a compiled function can reach becomes a plain tensor as the function is called.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.compiler import is_compiling

from torchdebug._introspect.reachable import reached
from torchdebug._torch_private import unavailable
from torchdebug._torch_private.autograd import NOT_IN_BACKWARD, backward_id, hooks_allowed, top_hooks
from torchdebug._torch_private.compiler import inside_compiled_code, transparent
from torchdebug._torch_private.dispatch import WATCHING
from torchdebug._torch_private.losses import watching_compiled_calls, why_not_chunkable, wrapped_cross_entropy
from torchdebug._torch_private.patches import FLOAT
from torchdebug._torch_private.sharing import CHECKPOINTING, base_of
from torchdebug._torch_private.transforms import is_observed
from torchdebug._util.interpreter import read_locals
from torchdebug.logits.held import Held, WriteGuard
from torchdebug.logits.loss import (
    bytes_in_loss,
    bytes_spared,
    chunked_cross_entropy,
    chunked_without_gradient,
    rows_per_chunk,
)
from torchdebug.logits.upcast import LazyFloat, Upcast, Uses

_LEAST_CLASSES = 2048
_LEAST_CHUNKS = 4
_HALF_PRECISION = torch.float16, torch.bfloat16
# Each chunked loss holds its logits until backward. For more than these, a scope's recomputing takes less.
_MOST_IN_SCOPES = 2
_COPIED = (
    "Compiled code was given the result of a large .float(), so the float32 copy had to be made. "
    "To spare it, hand that code the 16-bit tensor."
)
_DOUBLE_BACKWARD = (
    "A cross-entropy that had been computed by chunks was differentiated twice, so that step's second "
    "derivatives may differ from plain torch's in their last bits. Later losses were left to torch."
)


class LogitsSize(NamedTuple):
    """The size of a cross-entropy's logits, in bytes, for estimates of memory."""

    whole: int
    """Of each copy that torch's loss makes."""
    stored: int
    """Of the one tensor that the loss by chunks holds."""
    is_chunked: bool


def why_unavailable() -> str | None:
    return why_not_chunkable() or unavailable(CHECKPOINTING) or unavailable(WATCHING)


class LogitsPatches:
    """While installed, and while `is_wanted` says so, large cross-entropies on this thread go by chunks.

    `scope_unpack` is the unpack hook of checkpoint scopes. Under any other saved-tensor hooks, such as those
    of `torch.utils.checkpoint`, the loss is left to torch, since they decide what is stored.
    """

    def __init__(
        self, is_wanted: Callable[[], bool], scope_unpack: object, note: Callable[[str], None]
    ) -> None:
        self.spared = 0
        """An estimate of the bytes by which the latest losses lowered the peak. The owner sets it to 0."""
        self.spared_without_gradient = 0
        """The same for the largest loss that was computed with gradients off."""
        self.largest: LogitsSize | None = None
        """Of the logits that went by chunks, or would if they were larger. The owner sets it to None."""
        self._copied_upcast = 0
        """The id of the latest result of `.float()` that was too small to be lazy."""
        self._is_wanted = is_wanted
        self._scope_unpack = scope_unpack
        self._note = note
        self._guard = WriteGuard()
        self._thread: int | None = None
        self._pending = 0
        """The number of chunked losses that are waiting for backward."""
        self._vocabularies: set[int] = set()
        self._upcasts: dict[int, Uses] = {}
        """The latest lazy upcast of each width."""
        self._copied_widths: set[int] = set()
        """The widths of upcasts that compiled code has been given. There is no use in making those lazy."""
        self._buffers: WeakSet[Held] = WeakSet()
        """The 16-bit tensors behind the lazy upcasts that are alive."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        try:
            with (
                wrapped_cross_entropy(self._cross_entropy),
                FLOAT.wrapped(self._float),
                watching_compiled_calls(self._before_compiled_call),
            ):
                yield
            self.end_backward()
        finally:
            self.end_forward()

    def end_forward(self) -> None:
        self._guard.stop()
        self._pending = 0

    def protect(self, storage: UntypedStorage) -> None:
        """`storage` may be written unseen from now on."""
        self._guard.copy_what_lies_in(storage)

    def end_backward(self) -> None:
        self._guard.unshare()

    @transparent
    def _cross_entropy(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if is_compiling() or inside_compiled_code() or kwargs or len(args) != 6:
            return original(*args, **kwargs)
        if is_observed():
            return original(*args)
        logits, target, weight, reduction, ignore_index, smoothing = args
        # Class weights and smoothing are summed inside kernels, in an order that chunks cannot repeat.
        if weight is not None or smoothing or not _are_classes(target, logits):
            return original(*args)
        if not torch.is_grad_enabled() and type(logits) is Tensor and self._suits(logits):
            self.spared_without_gradient = max(self.spared_without_gradient, bytes_spared(logits))
            return chunked_without_gradient(logits, target, reduction, ignore_index)
        if not (_is_trained(logits) and self._suits(logits)):
            if logits.requires_grad and logits.shape[-1] >= _LEAST_CLASSES and logits.is_contiguous():
                self._note_size(logits, is_chunked=False)
            return original(*args)
        loss = chunked_cross_entropy(logits, target, reduction, ignore_index, self._guard, self._give_up)
        self._vocabularies.add(logits.shape[-1])
        self._pending += 1
        self._note_size(logits, is_chunked=True)
        self.spared = max(self.spared, bytes_spared(logits))
        return loss

    @transparent
    def _float(self, original: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if is_compiling() or inside_compiled_code() or args or kwargs:
            return original(tensor, *args, **kwargs)
        if not (_is_trained(tensor) and tensor.dtype in _HALF_PRECISION):
            return original(tensor)
        if is_observed() or not self._suits(tensor):
            result = original(tensor)
            self._copied_upcast = id(result)
            return result
        # A norm's input looks like logits until it is used. A scope can recompute only a plain result.
        width = tensor.shape[-1]
        if width in self._copied_widths:
            return original(tensor)
        if width not in self._vocabularies and width in self._upcasts and self._upcasts[width].has_others:
            return original(tensor)
        lazy: LazyFloat = Upcast.apply(tensor, self._guard, self._give_up_upcasts)
        self._upcasts[width] = lazy.uses
        self._buffers.add(lazy.buffer)
        return lazy

    def _note_size(self, logits: Tensor, *, is_chunked: bool) -> None:
        stored = logits.nbytes
        if type(logits) is LazyFloat:
            stored = logits.numel() * logits.buffer.tensor.itemsize
        elif not is_chunked and id(base_of(logits)) == self._copied_upcast:
            stored //= 2
        size = LogitsSize(bytes_in_loss(logits), stored, is_chunked)
        self.largest = max(size, self.largest or size)

    def _before_compiled_call(self, frame: FrameType) -> None:
        if not self._buffers:
            return
        for lazy in reached(read_locals(frame), LazyFloat).values():
            if type(lazy) is not LazyFloat:  # It has gone with another view of its base.
                continue
            if not lazy.uses.had_backward:
                self._copied_widths.add(base_of(lazy).shape[-1])
                self._note(_COPIED)
            lazy.become_plain()

    def _give_up_upcasts(self, why: str) -> None:
        self._thread = None
        self._note(why)

    def _suits(self, logits: Tensor) -> bool:
        """Return whether these logits are large enough to go by chunks, and may do so here."""
        if threading.get_ident() != self._thread or not _is_large(logits) or not self._is_wanted():
            return False
        if backward_id() != NOT_IN_BACKWARD or not hooks_allowed():
            return False
        if type(logits) is Tensor and logits.requires_grad and not logits.untyped_storage().resizable():
            return False  # NumPy has its address.
        hooks = top_hooks()
        return hooks is None or (hooks[1] is self._scope_unpack and self._pending < _MOST_IN_SCOPES)

    def _give_up(self) -> None:
        self._thread = None
        self._note(_DOUBLE_BACKWARD)


def _is_trained(logits: Tensor) -> bool:
    return type(logits) in (Tensor, LazyFloat) and logits.requires_grad and torch.is_grad_enabled()


def _is_large(logits: Tensor) -> bool:
    if logits.is_nested or logits.layout is not torch.strided or not (logits.is_cpu or logits.is_cuda):
        return False
    if logits.dim() < 2 or logits.shape[-1] < _LEAST_CLASSES or not logits.is_contiguous():
        return False
    return logits.numel() >= _LEAST_CHUNKS * rows_per_chunk(logits) * logits.shape[-1]


def _are_classes(target: object, logits: Tensor) -> bool:
    """Return whether `target` is one class index for each row. All else is left to torch."""
    if type(target) is not Tensor or not isinstance(logits, Tensor) or logits.is_nested or logits.dim() != 2:
        return False
    return target.dtype is torch.int64 and target.shape == logits.shape[:1] and target.device == logits.device

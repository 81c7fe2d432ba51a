"""`logits.float()` without the float32 copy, which is twice as large as the logits.

Note [Lazy upcasts]

A `LazyFloat` is a float32 tensor whose elements are still stored in 16 bits. Reshaping, slicing and copying
commute with the cast, and so does `argmax`, so they work on the 16 bits. Any other operator first converts
the whole buffer, for all its views, and from then on the tensor only passes operators on. Asking for its
storage converts it too, unless it is torchdebug that asks, which only inspects it and gets a placeholder.

The gradient comes back as a `LazyFloat` too, already rounded to 16 bits. Plain torch rounds only after it has
summed all the gradients of the float32 tensor. So this is done only if one loss was its only use.
Hooks and custom Functions count as uses, since they see the gradient. One that cannot be counted, such as a
Function that never touches its input, is noticed in backward and reported.
"""

import copy
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import Function

from torchdebug._torch_private.compiler import never_compiled
from torchdebug._torch_private.losses import (
    forbid_raw_pointer,
    inside_custom_function,
    make_wrapper,
    no_torch_function,
    swap_identities,
)
from torchdebug._torch_private.operators import operator_for
from torchdebug._torch_private.sharing import DATA, NoDispatch, base_of
from torchdebug._torch_private.storages import field_of
from torchdebug.logits.held import Held, WriteGuard

_VIEWS = {"view", "_unsafe_view", "slice"}
_COPIES = {"clone", "slice_backward"}
_ROUNDED = (
    "The gradient of logits.float() was changed by a hook or a custom Function after it had been rounded to "
    "16 bits, so that step's gradients may differ from plain torch's in their last bits. Later losses were "
    "left to torch."
)


@dataclass
class Uses:
    """What has been done with the result of one `.float()`, and with its views and copies."""

    tensors: "list[weakref.ref[LazyFloat]]" = field(default_factory=list)
    losses: int = 0
    has_others: bool = False  # Whether anything but a loss has used it.
    is_rounded: bool = False
    """Whether a gradient in 16 bits is on its way to the `.float()`."""
    had_backward: bool = False


class LazyFloat(Tensor):
    """See Note [Lazy upcasts]. `buffer` is flat, and the tensor's own strides and offset index into it."""

    buffer: Held
    uses: Uses

    __torch_function__ = no_torch_function

    @staticmethod
    def on(buffer: Held, uses: Uses, like: Tensor, dtype: torch.dtype = torch.float32) -> "LazyFloat":
        """Return the tensor that stands for `like`, which is a view of the buffer."""
        offset = like.storage_offset() - buffer.tensor.storage_offset()
        lazy: LazyFloat = make_wrapper(
            LazyFloat, like.shape, like.stride(), offset, dtype=dtype, device=like.device
        )
        forbid_raw_pointer(lazy)  # C++ would be handed a null pointer.
        lazy.buffer = buffer
        lazy.uses = uses
        uses.tensors.append(weakref.ref(lazy))
        return lazy

    @staticmethod
    def of(low: Tensor, uses: Uses) -> "LazyFloat":
        """Return `low.float()`, for a detached tensor that has no gaps between its elements."""
        return LazyFloat.on(Held(low.as_strided((low.numel(),), (1,)).detach()), uses, low)

    @property
    def is_converted(self) -> bool:
        return self.buffer.tensor.dtype is self.dtype

    def stored(self) -> Tensor:
        """Return its elements as they are stored now, in 16 or 32 bits."""
        flat = self.buffer.tensor if self.is_converted else self.buffer.read()
        return flat.as_strided(self.shape, self.stride(), flat.storage_offset() + self.storage_offset())

    def converted(self) -> Tensor:
        """Return a plain, detached float32 tensor that shares its elements."""
        self.uses.has_others = True
        if not self.is_converted:
            with torch.inference_mode(False):
                self.buffer.replace(self.buffer.read().to(torch.float32))
        return self.stored()

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operator = operator_for(func)
        first = args[0]
        kwargs = kwargs or {}
        if type(first) is LazyFloat and inside_custom_function():
            first.uses.has_others = True
        if type(first) is LazyFloat and operator.reshapes_in_place:
            with NoDispatch():
                return func(*args, **kwargs)
        is_lazy = type(first) is LazyFloat and not first.is_converted and not operator.written
        if is_lazy and operator.name in _VIEWS and func is not torch.ops.aten.view.dtype:
            return LazyFloat.on(first.buffer, first.uses, func(first.stored(), *args[1:], **kwargs))
        if is_lazy and operator.name in _COPIES:
            return LazyFloat.of(func(first.stored(), *args[1:], **kwargs), first.uses)
        if is_lazy and operator.name == "argmax":
            return func(first.stored(), *args[1:], **kwargs)
        # After backward the peak is over, and a plain tensor is the safer thing to hand out.
        if is_lazy and operator.name == "detach" and not first.uses.had_backward:
            # If it is made a leaf, its gradient is the user's to see, and must not be rounded.
            return LazyFloat.on(first.buffer, Uses(has_others=True), first.stored())
        return func(*_plain(args), **{name: _plain(value) for name, value in kwargs.items()})

    # The methods below do not go through the dispatcher.

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        self.uses.has_others = True
        return super().register_hook(hook)

    def retain_grad(self) -> None:
        self.become_plain()  # Afterwards torch could no longer swap it.
        Tensor.retain_grad(self)

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        self.uses.has_others |= not _is_called_by_torchdebug()  # A node takes hooks too.
        return field_of(self, "grad_fn")

    @property
    def data(self) -> Tensor:
        return self.converted()

    @data.setter
    def data(self, values: Tensor) -> None:
        values = values.converted() if type(values) is LazyFloat else values.detach()
        size = values.untyped_storage().nbytes() // values.itemsize
        self.uses.has_others = True
        other = LazyFloat.on(Held(values.as_strided((size,), (1,), 0)), self.uses, values, values.dtype)
        DATA.__set__(self, other)
        self.buffer = other.buffer

    def untyped_storage(self) -> UntypedStorage:
        return Tensor.untyped_storage(self if _is_called_by_torchdebug() else self.converted())

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_leaf().__dlpack__(*args, **kwargs)

    def __format__(self, format_spec: str) -> str:
        return format(self.as_plain(), format_spec)

    def data_ptr(self) -> int:
        return self.converted().data_ptr()

    def tolist(self) -> Any:
        return self.converted().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._as_leaf().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_leaf().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._as_leaf(), memo) if self.is_leaf else super().__deepcopy__(memo)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return repr(self.as_plain())

    def as_plain(self) -> Tensor:
        self.converted()
        return self.view_as(self)

    def become_plain(self) -> None:
        """Turn this very object into a plain tensor, as compiled code needs.

        Its base and the other views of that go with it, so that autograd sees a write to one in all.
        """
        base = base_of(self)
        tensors = [reference() for reference in self.uses.tensors]
        views = [each for each in tensors if type(each) is LazyFloat and each is not base]
        views = [each for each in views if base_of(each) is base and each.requires_grad == base.requires_grad]
        with torch.inference_mode(False), torch.enable_grad():
            plain = WithValues.apply(base, cast(LazyFloat, base).converted())
            for view in views:
                offset = plain.storage_offset() + view.storage_offset() - base.storage_offset()
                swap_identities(view, plain.as_strided(view.shape, view.stride(), offset))
            swap_identities(base, plain)

    def _as_leaf(self) -> Tensor:
        return self.converted().detach().requires_grad_(self.requires_grad)


class Upcast(Function):
    """`low.float()`, for a contiguous tensor of 16 bits."""

    @staticmethod
    def forward(ctx: Any, low: Tensor, guard: WriteGuard, on_inexact: Callable[[str], None]) -> Tensor:
        ctx.dtype = low.dtype
        ctx.uses = Uses()
        ctx.on_inexact = on_inexact
        lazy = LazyFloat.of(low.detach(), ctx.uses)
        guard.protect(lazy.buffer)
        return lazy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if ctx.uses.is_rounded and type(gradient) is not LazyFloat:
            ctx.on_inexact(_ROUNDED)
        ctx.uses.is_rounded = False
        ctx.uses.had_backward = True
        stored = gradient.stored() if type(gradient) is LazyFloat else gradient
        return stored.to(ctx.dtype), None, None


class WithValues(Function):
    """Returns `values` as a plain tensor whose gradient goes to `logits`. Unlike a view, it has no base."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, values: Tensor) -> Tensor:
        return values.to(logits.dtype).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _is_called_by_torchdebug() -> bool:
    """Whether the method that calls this was itself called from this package."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("torchdebug.")


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.converted() if type(value) is LazyFloat else value

"""What computing a cross-entropy by chunks needs of torch."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from torchdebug._torch_private import patches, private, unavailable
from torchdebug._torch_private.compiler import never_compiled, scriptable
from torchdebug._torch_private.sharing import references_to_storage

CHUNKING = "Cross-entropy by chunks"

_run_backward = private("torch.autograd.graph:_engine_run_backward", CHUNKING)
private("torch._C:_storage_Use_Count", CHUNKING)
_is_forward_ad_enabled = private("torch._C:_is_fwd_grad_enabled", CHUNKING)
_swap_impl = private("torch._C:_swap_tensor_impl", CHUNKING)
private("torch:UntypedStorage._cdata", CHUNKING)

cross_entropy = private("torch._C:_nn.cross_entropy_loss", CHUNKING)
nll_loss = private("torch._C:_nn.nll_loss", CHUNKING)
make_wrapper = private("torch:Tensor._make_wrapper_subclass", CHUNKING)
forbid_raw_pointer = private("torch._C:_set_throw_on_mutable_data_ptr", CHUNKING)
no_torch_function = private("torch._C:_disabled_torch_function_impl", CHUNKING)
is_whole_backward: Callable[[], bool] = private("torch.autograd:_is_checkpoint_valid", CHUNKING)
"""False under `torch.autograd.grad` and `backward(inputs=...)`, which hand gradients to the caller."""


@contextmanager
def wrapped_cross_entropy(wrapper: Callable[..., Tensor]) -> Iterator[None]:
    """Wrap the function that `F.cross_entropy` looks up at each call, whatever name it was imported by."""
    with (
        patches.CROSS_ENTROPY.wrapped(wrapper),
        scriptable(patches.CROSS_ENTROPY, "aten::cross_entropy_loss"),
    ):
        yield


def unwatched_gradient(output: Tensor, source: Tensor | GradientEdge, weights: Tensor) -> Tensor:
    """`torch.autograd.grad`, which a run does not take for another backward of the user's."""
    gradient: Tensor = _run_backward((output,), (weights,), False, False, (source,), False, False)[0]
    return gradient


def inside_custom_function() -> bool:
    """Whether a `Function`'s forward may be running. Unlike `no_grad`, it turns forward-mode AD off too."""
    return not _is_forward_ad_enabled()


def why_not_chunkable() -> str | None:
    """Return why this torch cannot go by chunks, or None. The probe imports dynamo, which takes seconds."""
    private("torch._dynamo.eval_frame:_callback_from_stance", CHUNKING)
    return unavailable(CHUNKING)


def watching_compiled_calls(before: Callable[[FrameType], None]) -> AbstractContextManager[None]:
    """Hear of each call into compiled code, before dynamo looks at it. The frame has the arguments."""

    @never_compiled
    def enter(original: Callable[[object], object], callback: object) -> object:
        if callback is not None:  # `torch.compiler.disable`, which optimizers use, comes here too.
            before(sys._getframe(2))
        return original(callback)

    return patches.COMPILED_CALL.wrapped(enter)


def swap_identities(tensor: Tensor, other: Tensor) -> None:
    """Make each Python object be the other tensor. Unlike `swap_tensors`, this allows views of them."""
    _swap_impl(tensor, other)
    tensor.__class__, other.__class__ = type(other), type(tensor)
    tensor.__dict__, other.__dict__ = vars(other), vars(tensor)


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether no other tensor lies on its storage, and no Python object holds that, as a recipe may."""
    return references_to_storage(tensor) == references_to_storage(torch.empty(0, device="cpu"))

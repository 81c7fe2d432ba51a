"""Dispatch modes: seeing every operation, and running one unseen."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from torchdebug._torch_private import private, unavailable

WATCHING = "Watching operations"

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode", WATCHING)
    if unavailable(WATCHING):
        TorchDispatchMode = object

_DisableTorchDispatch = private("torch._C:_DisableTorchDispatch", WATCHING)
_DisableTorchFunction = private("torch._C:DisableTorchFunction", WATCHING)


class OperationMode(TorchDispatchMode):
    """A dispatch mode that leaves compiled code compiled and does not import dynamo."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide the block from dispatch modes, tensor subclasses' overrides and autograd."""
    if unavailable(WATCHING):
        with torch.no_grad():
            yield
        return
    with _DisableTorchDispatch(), _DisableTorchFunction(), torch.no_grad():
        yield


def has_own_dispatch(tensor: Any) -> bool:
    """Whether `tensor` is a subclass that implements operations itself, such as DTensor or a fake tensor."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def without_overrides() -> AbstractContextManager[object]:
    """Keep `__torch_function__`, which is a user's code, from running inside the block."""
    return nullcontext() if unavailable(WATCHING) else _DisableTorchFunction()

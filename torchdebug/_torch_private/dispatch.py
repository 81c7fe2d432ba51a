"""Dispatch modes: seeing every operation, and running one unseen."""

import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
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
_push_mode = private("torch._C:_push_on_torch_dispatch_stack", WATCHING)
_pop_mode = private("torch._C:_pop_torch_dispatch_stack", WATCHING)
_mode_at = private("torch._C:_get_dispatch_stack_at", WATCHING)
_mode_count = private("torch._C:_len_torch_dispatch_stack", WATCHING)
_DYNAMO_IGNORES_MODES = hasattr(TorchDispatchMode, "ignore_compile_internals")


class OperationMode(TorchDispatchMode):
    """A dispatch mode that leaves compiled code compiled and does not import dynamo."""

    supports_higher_order_operators = True
    height = 2
    """Of our modes, a lower one lies nearer to the kernels. The CPU's limit is at 0, and resuming at 1."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def is_infra_mode(cls) -> bool:
        # Torch 2.8 does not ask the question above, and gives up compiling under any other kind of mode.
        return not _DYNAMO_IGNORES_MODES

    if not _DYNAMO_IGNORES_MODES and not TYPE_CHECKING:

        def __enter__(self) -> "OperationMode":
            self._hiding = hidden_from_guards()
            self._hiding.__enter__()
            return super().__enter__()

        def __exit__(self, *failure: Any) -> None:
            super().__exit__(*failure)
            self._hiding.__exit__(None, None, None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


_failures = deque([""], maxlen=1)


def note_failure(error: Exception) -> None:
    """For a mode that an operation's error passes through: TorchScript would lose the message."""
    _failures.append(str(error))


def last_failure() -> str:
    return _failures[0]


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


def put_at_bottom(mode: OperationMode) -> None:
    """Start a mode beneath any that are active, so that it can outlive them and sees what they run."""
    modes = _unstack()
    lower = [each for each in modes if isinstance(each, OperationMode) and each.height < mode.height]
    _restack([*lower, mode, *(each for each in modes if each not in lower)])


def take_out(mode: OperationMode) -> None:
    _restack([other for other in _unstack() if other is not mode])


def restore_versions(written: Iterable[torch.Tensor]) -> None:
    """For a mode that has run an operator which `forgets_versions`. Of several modes, the last does it."""
    if not has_our_modes():
        torch.autograd.graph.increment_version([tensor for tensor in written if not tensor.is_inference()])


def has_mode(mode: OperationMode) -> bool:
    return any(_mode_at(at) is mode for at in range(_mode_count()))


def has_our_modes() -> bool:
    return not unavailable(WATCHING) and any(
        isinstance(_mode_at(at), OperationMode) for at in range(_mode_count())
    )


def take_out_ours() -> None:
    """For an autograd node's pre-hook. The engine puts the modes back when the node has run."""
    _restack([mode for mode in _unstack() if not isinstance(mode, OperationMode)])


@contextmanager
def hidden_from_guards() -> Iterator[None]:
    """Torch 2.8 makes guards with no mode active, so that under one they fail and it compiles at every call.

    Take our modes out while dynamo is in charge of frames. The compiled graph itself runs under them.
    """
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    if _DYNAMO_IGNORES_MODES or unavailable(WATCHING) or not hasattr(frames, "_maybe_set_eval_frame"):
        yield
        return
    original, thread = frames._maybe_set_eval_frame, threading.get_ident()
    hidden: list[Any] = []

    def set_callback(callback: object) -> object:
        if threading.get_ident() == thread:
            modes = [*hidden, *_unstack()]
            hidden[:] = [mode for mode in modes if callback is not None and isinstance(mode, OperationMode)]
            _restack([mode for mode in modes if mode not in hidden])
        return original(callback)

    frames._maybe_set_eval_frame = set_callback
    try:
        yield
    finally:
        frames._maybe_set_eval_frame = original


def _unstack() -> list[Any]:
    return [_pop_mode(None) for _ in range(_mode_count())][::-1]


def _restack(modes: list[Any]) -> None:
    for mode in modes:
        _push_mode(mode)

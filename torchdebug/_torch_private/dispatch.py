"""Dispatch modes: seeing every operation, and running one unseen."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from torchdebug._torch_private import patches, private, unavailable
from torchdebug._torch_private.compiler import never_compiled
from torchdebug._torch_private.operators import Operator, operator_for, written_by
from torchdebug._torch_private.sharing import any_storage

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
parse_key = private("torch._C:_dispatch_key_parse", WATCHING)
_include_key = private("torch._C:_dispatch_tls_set_dispatch_key_included", WATCHING)
_lifts_only_cpu = private("torch._C:_only_lift_cpu_tensors", WATCHING)
_lift_only_cpu = private("torch._C:_set_only_lift_cpu_tensors", WATCHING)
_DYNAMO_IGNORES_MODES = hasattr(TorchDispatchMode, "ignore_compile_internals")
_NO_KWARGS: dict[str, Any] = {}


class OperationMode(TorchDispatchMode):
    """The base of our dispatch modes, which override `run`.

    It leaves compiled code compiled, does not import dynamo, and follows Note [Stepping aside].
    """

    supports_higher_order_operators = True
    height = 2
    """Of our modes, a lower one lies nearer to the kernels. The CPU's limit is at 0, and resuming at 1."""
    defers_to = ""
    """Tensor subclasses from this package get the operator first, and the mode sees what they run."""
    is_active = False
    """True between `start` and `stop`."""

    def start(self) -> None:
        """Activate the mode beneath the user's, so that it can outlive them and sees what they run."""
        if not self.is_active:
            self.is_active = True
            modes = _unstack()
            lower = [each for each in modes if isinstance(each, OperationMode) and each.height < self.height]
            _restack([*lower, self, *(each for each in modes if each not in lower)])

    def stop(self) -> None:
        if self.is_active:
            self.is_active = False
            _restack([other for other in _unstack() if other is not self])

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call `operator.function`, and return its result."""
        raise NotImplementedError

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _mode_count() and has_tracing_mode():
            return func(*args, **kwargs or _NO_KWARGS)
        if types and self.defers_to and any(kind.__module__.startswith(self.defers_to) for kind in types):
            return NotImplemented
        operator = operator_for(func)
        try:
            result = self.run(operator, args, kwargs or _NO_KWARGS)
        except RuntimeError as error:
            _failures.append(str(error))
            raise
        if operator.forgets_versions and not has_our_modes():  # Of several modes, the last does it.
            torch.autograd.graph.increment_version([each for each in args[0] if not each.is_inference()])
        return result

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


class WriteMode(OperationMode):
    """A mode that is told of each in-place write before it happens. Override `before_write`."""

    def before_write(self, storage: torch.UntypedStorage, tensor: torch.Tensor, operator: Operator) -> None:
        raise NotImplementedError

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.written:
            for tensor in written_by(operator, args, kwargs):
                if (storage := any_storage(tensor)) is not None:
                    self.before_write(storage, tensor, operator)
        return operator.function(*args, **kwargs)


_failures = deque([""], maxlen=1)


def last_failure() -> str:
    """The message of the last error that passed through one of our modes. TorchScript would lose it."""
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


def put_on_top(mode: OperationMode) -> None:
    """For a hook of an autograd node. The engine takes the mode out when it has finished with the node."""
    _push_mode(mode)


def outlasting_inference_mode() -> AbstractContextManager[None]:
    """Let our modes start and stop inside `torch.inference_mode`.

    On leaving, it puts back the dispatch keys as they were, and two of those say whether any mode is active.
    """

    @never_compiled
    def leave(original: Callable[..., None], *args: Any) -> None:
        original(*args)
        if not torch.compiler.is_compiling():
            for name in ("Python", "PythonTLSSnapshot"):
                _include_key(parse_key(name), _mode_count() > 0)

    return nullcontext() if unavailable(WATCHING) else patches.INFERENCE_MODE_EXIT.wrapped(leave)


def constructors_seen_by_modes() -> AbstractContextManager[None]:
    """Let modes see the copy that `torch.tensor(..., device=)` makes, which torch usually hides."""
    return patches.CONSTRUCTORS.applied(_lifting_only_cpu_tensors)


@contextmanager
def _lifting_only_cpu_tensors() -> Iterator[None]:
    before = _lifts_only_cpu()
    try:
        _lift_only_cpu(True)
        yield
    finally:
        _lift_only_cpu(before)


def has_our_modes() -> bool:
    return not unavailable(WATCHING) and any(
        isinstance(_mode_at(at), OperationMode) for at in range(_mode_count())
    )


def has_other_modes() -> bool:
    if unavailable(WATCHING) or not _mode_count():
        return False
    return any(not isinstance(_mode_at(at), OperationMode) for at in range(_mode_count()))


def has_tracing_mode() -> bool:
    """Return whether torch's fake, proxy or functional mode is active. Those lie beneath all others."""
    return _mode_count() > 0 and hasattr(_mode_at(0), "_mode_key")


def without_our_modes() -> AbstractContextManager[None]:
    return _keeping(lambda mode: not isinstance(mode, OperationMode))


def without_other_modes() -> AbstractContextManager[None]:
    return _keeping(lambda mode: isinstance(mode, OperationMode))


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
    thread = threading.get_ident()
    hidden: list[Any] = []

    def set_callback(original: Callable[[object], object], callback: object) -> object:
        if threading.get_ident() == thread:
            modes = [*hidden, *_unstack()]
            hidden[:] = [mode for mode in modes if callback is not None and isinstance(mode, OperationMode)]
            _restack([mode for mode in modes if mode not in hidden])
        return original(callback)

    with patches.DYNAMO_SET_CALLBACK.wrapped(set_callback):
        yield


@contextmanager
def _keeping(is_kept: Callable[[object], bool]) -> Iterator[None]:
    """Take the other modes out for the block, which must leave the stack of modes as it finds it."""
    if unavailable(WATCHING):
        yield
        return
    modes = _unstack()
    try:
        _restack([mode for mode in modes if is_kept(mode)])
        yield
    finally:
        _unstack()
        _restack(modes)


def _unstack() -> list[Any]:
    return [_pop_mode(None) for _ in range(_mode_count())][::-1]


def _restack(modes: list[Any]) -> None:
    for mode in modes:
        _push_mode(mode)

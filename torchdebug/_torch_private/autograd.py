"""The autograd engine's state, and the stack of saved-tensor hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torchdebug._torch_private import patches, private
from torchdebug._torch_private.sharing import CHECKPOINTING

Hooks = tuple[Callable[[Any], Any], Callable[[Any], Any]]

NOT_IN_BACKWARD = -1
backward_id: Callable[[], int] = private("torch._C:_current_graph_task_id", CHECKPOINTING)
keeps_graph: Callable[[], bool] = private(
    "torch._C:_autograd._get_current_graph_task_keep_graph", CHECKPOINTING
)
is_forward_ad_enabled: Callable[[], bool] = private("torch._C:_is_fwd_grad_enabled", CHECKPOINTING)
"""It is off inside a custom `Function`, and unlike gradients it stays on under `no_grad`."""
NoAutocast = private("torch._C:_DisableAutocast", CHECKPOINTING)
NoSubclassOverrides = private("torch._C:DisableTorchFunctionSubclass", CHECKPOINTING)

push_hooks = private("torch._C:_autograd._push_saved_tensors_default_hooks", CHECKPOINTING)
pop_hooks = private("torch._C:_autograd._pop_saved_tensors_default_hooks", CHECKPOINTING)
hooks_allowed: Callable[[], bool] = private(
    "torch._C:_autograd._saved_tensors_hooks_is_enabled", CHECKPOINTING
)
_top_hooks = private("torch._C:_autograd._top_saved_tensors_default_hooks", CHECKPOINTING)
_engine = private("torch.autograd:Variable._execution_engine", CHECKPOINTING)
private("torch._C:_autograd._saved_tensors_hooks_disable", CHECKPOINTING)
private("torch._C:_autograd._saved_tensors_hooks_enable", CHECKPOINTING)


def top_hooks() -> Hooks | None:
    hooks: Hooks | None = _top_hooks(False)
    return hooks


def after_backward(callback: Callable[[], None]) -> None:
    _engine.queue_callback(callback)


@contextmanager
def around_hook_ban(before: Callable[[], None], after: Callable[[], None]) -> Iterator[None]:
    """Be told when `torch.func` forbids saved-tensor hooks, and when it allows them again."""

    def ban(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        before()
        original(*args, **kwargs)

    def allow(original: Callable[[], None]) -> None:
        original()
        after()

    with (
        patches.HOOK_BAN.replaced(lambda original: partial(ban, original)),
        patches.HOOK_BAN_END.replaced(lambda original: partial(allow, original)),
    ):
        yield

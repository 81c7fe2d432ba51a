"""Seeing the input and output of each layer during a call of a model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from torchdebug._introspect.module_paths import modules_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class LayerCall(NamedTuple):
    """One call of a module. Its `path` is as in `named_modules()`, and so empty for the model itself."""

    path: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@contextmanager
def watching(
    model: nn.Module,
    *,
    before: Callable[[LayerCall], Arguments | None] | None = None,
    after: Callable[[LayerCall, Any], Any] | None = None,
) -> Iterator[None]:
    """Call `before(call)` and `after(call, output)` around each call of `model` or of a module inside it.

    As with torch's hooks, a result other than None replaces the arguments or the output. A later layer may
    overwrite a tensor in place, so clone what you keep. Modules that TorchScript compiled are not seen.
    """

    def enter(path: str, module: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
        return None if before is None else before(LayerCall(path, module, args, kwargs))

    def leave(path: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        return None if after is None else after(LayerCall(path, module, args, kwargs), output)

    with ExitStack() as hooks:
        for path, module in modules_in(model):
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, path), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(leave, path), with_kwargs=True))
        hooks.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def without_graph() -> AbstractContextManager[object]:
    """Store nothing for backward. Unlike `no_grad`, this keeps the kernels that training uses."""

    def refuse(nothing: None) -> NoReturn:
        raise RuntimeError("torchdebug cannot look inside a model whose forward computes gradients")

    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, refuse)

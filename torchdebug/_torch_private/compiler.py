"""Staying out of `torch.compile`'s way, without importing it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch

from torchdebug._torch_private import goes_without, patches, private, unavailable

COMPILED = "Watching compiled code"
_WRAPPERS = "Recognising compiled modules"
_SCRIPTING = "Scripting wrapped functions"

_script_builtins = private("torch.jit._builtins:_get_builtin_table", _SCRIPTING)
_set_strategy = private("torch._C:_dynamo.eval_frame.set_code_exec_strategy", COMPILED)
_Strategy = private("torch._C:_dynamo.eval_frame._FrameExecStrategy", COMPILED)
_Action = private("torch._C:_dynamo.eval_frame._FrameAction", COMPILED)
_callback = private("torch._C:_dynamo.eval_frame.get_eval_frame_callback", COMPILED)
private("torch.nn:Module._compiled_call_impl", _WRAPPERS)

Function = TypeVar("Function", bound=Callable[..., Any])

# A builtin, because dynamo would compile a Python function that is called from compiled code.
inside_compiled_code: Callable[[], object] = bool if unavailable(COMPILED) else _callback


def never_compiled(function: Function) -> Function:
    """For callbacks that fire inside compiled code: dynamo leaves it and all that it calls alone."""
    if not unavailable(COMPILED):
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP))
    return function


def transparent(function: Function) -> Function:
    """Dynamo leaves the function alone, but still compiles what it calls."""
    if not unavailable(COMPILED):
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.DEFAULT))
    return function


@contextmanager
def scriptable(wrapper: patches.Attribute, operator: str) -> Iterator[None]:
    """Tell TorchScript that a wrapped function is `operator`. It knows torch's functions by their ids."""

    @contextmanager
    def registered() -> Iterator[None]:
        table = _script_builtins()
        key = id(wrapper.current())
        table[key] = operator
        try:
            yield
        finally:
            del table[key]

    if goes_without(_SCRIPTING, "torch.jit.script may fail inside a run."):
        yield
        return
    with patches.SCRIPT_BUILTINS.applied(registered):
        yield


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `module` went through `torch.compile`, `Module.compile` or TorchScript."""
    kinds = (torch.jit.ScriptModule, _wrapper() if "torch._dynamo.eval_frame" in sys.modules else ())
    return isinstance(module, kinds) or vars(module).get("_compiled_call_impl") is not None


@cache
def _wrapper() -> Any:
    """What `torch.compile` returns for a module."""
    kind = private("torch._dynamo.eval_frame:OptimizedModule", _WRAPPERS)
    return () if goes_without(_WRAPPERS, "Run one with --checkpoint off.") else kind

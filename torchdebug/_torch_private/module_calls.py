"""What a module holds, and what torch's frames of a module call hold. Runs no code of a subclass."""

from types import FrameType
from typing import Any, TypeGuard

import torch
from torch import nn

from torchdebug._torch_private import goes_without, private_fields, private_module
from torchdebug._torch_private.module_names import DECORATORS, OPERATORS
from torchdebug._util.interpreter import short_name

PARAMETERS, BUFFERS, CHILDREN = TABLES = ("_parameters", "_buffers", "_modules")
"""The attributes in which a module keeps what is registered with it."""

_MODULE = "torch.nn.modules.module"
_PLUMBING = frozenset({"_wrapped_call_impl", "_call_impl", "__call__"})
_OWN_ATTRIBUTES = frozenset(vars(nn.Module()))

_CALLS = "Reading torch's own frames"
_CONTENTS = "Looking into modules"

private_module(OPERATORS, _CALLS)
private_module(DECORATORS, _CALLS)
private_fields(nn.Module(), _CONTENTS, *TABLES)


def is_module(value: object) -> TypeGuard[nn.Module]:
    """`isinstance` would ask a proxy for its `__class__`, which runs its code."""
    return issubclass(type(value), nn.Module)


def children_of(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, lists a shared module under each of its names."""
    return {name: child for name, child in _table(module, CHILDREN).items() if is_module(child)}


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its own parameters, then its own buffers."""
    both = {**_table(module, PARAMETERS), **_table(module, BUFFERS)}
    return {name: tensor for name, tensor in both.items() if tensor is not None}


def registered_in(module: nn.Module) -> dict[str, Any]:
    """The attributes that `Module.__getattr__` would find."""
    return {name: value for table in TABLES for name, value in _table(module, table).items()}


def plain_attributes_of(module: nn.Module) -> dict[str, Any]:
    """The attributes that torch knows nothing about, so that `.to()` leaves them behind."""
    return {name: value for name, value in _attributes(module).items() if name not in _OWN_ATTRIBUTES}


def is_call(frame: FrameType) -> bool:
    """True for exactly one frame of each module call."""
    if goes_without(_CALLS, "Reports may lack the arguments of module calls."):
        return False
    return frame.f_code.co_name == "_call_impl" and frame.f_globals.get("__name__") == _MODULE


def is_plumbing(frame: FrameType) -> bool:
    """Whether `frame` is on the way from `module(x)` to `forward`."""
    return frame.f_code.co_name in _PLUMBING or runs_hooks(frame)


def call_arguments(frame: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What the call in `frame` passed, even if `forward` has rebound its parameters since."""
    return frame.f_locals.get("args", ()), frame.f_locals.get("kwargs", {})


def running_hook(frame: FrameType, following: FrameType) -> str | None:
    """`forward hook NAME`, if that is what `frame` called to get to `following`."""
    if not runs_hooks(frame):
        return None
    is_before = "bw_hook" not in frame.f_locals  # That is bound between the pre-hooks and `forward`.
    if not is_before and frame.f_locals.get("result") is None:
        return None
    kind = "forward pre-hook" if is_before else "forward hook"
    return f"{kind} {short_name(following.f_code)}"


def runs_hooks(frame: FrameType) -> bool:
    """True for the frame that a call has only if the module has hooks."""
    return frame.f_code.co_name == "inner" and frame.f_globals.get("__name__") == _MODULE


def _attributes(module: nn.Module) -> dict[str, Any]:
    attributes: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return attributes


def _table(module: nn.Module, name: str) -> dict[str, Any]:
    if goes_without(_CONTENTS, "Their layers and weights go unnamed."):
        return {}
    # A scripted module's tables are wrappers that offer little more than `items`.
    table = _attributes(module).get(name, {})
    return table if type(table) is dict else dict(table.items())

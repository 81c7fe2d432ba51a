"""Where the input of the failing layer came from."""

import ast
from typing import NamedTuple

from torch import nn

from torchdebug._introspect.bindings import last_set_to, means_the_same
from torchdebug._introspect.module_paths import Route, class_name, forward_code, in_words, routes_to
from torchdebug._introspect.peek import is_a, peek, scope_of
from torchdebug._introspect.source import place_of, quoted
from torchdebug._torch_private.module_calls import (
    children_of,
    has_forward_hooks,
    is_module,
    may_have_had_hooks,
    plain_attributes_of,
)
from torchdebug._torch_private.storages import may_be_written
from torchdebug._util.describe import describe_tensor, is_tensor
from torchdebug.errors.failure import Failure
from torchdebug.errors.module_stack import ModuleCall
from torchdebug.errors.nodes import last_with_parameters, node_of

_CHANGE_NOTHING = ("torch.nn.modules.activation", "torch.nn.modules.dropout")


class _Source(NamedTuple):
    words: str
    modules: tuple[nn.Module, ...] = ()
    """The modules that the value came out of or passed through, whose hooks could have changed it."""


def source_of_input(failure: Failure) -> str:
    """Return words such as ` from head.0 (Flatten)`, or nothing if the source is unknown.

    They begin with `after` instead if a hook or an in-place operation may have changed the value since.
    """
    value = failure.calls[-1].first_argument
    source, passed = _find_source(failure.calls, value)
    modules = [*passed, *(source.modules if source else ())]
    note = " (a hook may have changed it)" * any(map(has_forward_hooks, modules))
    if source is None:
        return _nearest_layer(value, failure) + note
    is_in_doubt = any(map(may_have_had_hooks, modules)) or (is_tensor(value) and may_be_written(value))
    return f" {'after' if is_in_doubt else 'from'} {source.words}{note}"


def _find_source(calls: list[ModuleCall], value: object) -> tuple[_Source | None, list[nn.Module]]:
    """Follow `value` outwards through `calls`. Return its source, and the modules that handed it on."""
    passed: list[nn.Module] = []
    for call, parent in zip(reversed(calls), [*reversed(calls[:-1]), None], strict=True):
        passed.append(call.module)
        position = _position_of(value, call)
        if parent and position == 0 and (source := _before(call, parent)):
            return source, passed
        if not (parent and _hands_on(parent, value)):
            return None if position is None else _in_source(call, parent, position), passed
        if _is_chain(parent.module):
            value = parent.first_argument
            passed += children_of(parent.module).values()
    return None, passed


def _nearest_layer(value: object, failure: Failure) -> str:
    node = node_of(value) if is_tensor(value) else None
    nearby = last_with_parameters(node, failure.variables) if node else None
    return f" after {_titled(nearby.path, nearby.modules[-1][1])}" if nearby and nearby.path else ""


def _titled(path: str, module: nn.Module) -> str:
    return f"{in_words(path)} ({class_name(module)})"


def _position_of(value: object, call: ModuleCall) -> int | None:
    return next((index for index, each in enumerate(call.arguments.values()) if each is value), None)


def _form(value: object) -> object:
    """What a layer can object to."""
    if not is_tensor(value):
        return type(value)
    described = describe_tensor(value)
    return described.dtype, described.shape, described.device


def _is_chain(module: nn.Module) -> bool:
    """A subclass of `Sequential` with a `forward` of its own may do anything between its modules."""
    return forward_code(module) is nn.Sequential.forward.__code__


def _hands_on(parent: ModuleCall, value: object) -> bool:
    is_passed = _position_of(value, parent) is not None
    return is_passed or (_is_chain(parent.module) and _form(parent.first_argument) == _form(value))


def _before(call: ModuleCall, parent: ModuleCall) -> _Source | None:
    """In a `Sequential`: the last module before the call that can have changed the shape or the dtype."""
    if not _is_chain(parent.module) or call.other_paths:
        return None
    source = None
    passed = list[nn.Module]()
    for name, child in children_of(parent.module).items():
        if (path := parent.route.then(Route(name)).path) == call.route.path:
            return source and _Source(_titled(*source), (source[1], *passed))
        if _changes_nothing(child):
            passed.append(child)
        else:
            source = (path, child)
            passed = []
    return None


def _changes_nothing(module: nn.Module) -> bool:
    is_plain = type(module).__module__ in _CHANGE_NOTHING and "forward" not in plain_attributes_of(module)
    return is_plain and not is_a(module, nn.GLU)


def _in_source(call: ModuleCall, parent: ModuleCall | None, position: int) -> _Source | None:
    """What the calling line passes, or what that variable was last set to."""
    if call.caller is None or call.caller.library == "torch":
        return None
    place = place_of(call.caller)
    scope = scope_of(call.caller)
    if not (isinstance(place.node, ast.Call) and peek(place.node.func, scope) is call.module):
        return None
    passed = place.node.args[: position + 1]
    if len(passed) <= position or any(isinstance(each, ast.Starred) for each in passed):
        return None
    argument = passed[position]
    if (node := last_set_to(argument.id, place) if isinstance(argument, ast.Name) else argument) is None:
        return None
    maker = (
        peek(node.func, scope) if isinstance(node, ast.Call) and means_the_same(node.func, place) else None
    )
    if parent and is_module(maker) and len(routes := routes_to(maker, parent.module)) == 1:
        return _Source(_titled(parent.route.then(routes[0]).path, maker), (maker,))
    return _Source(quoted(node) + (f" in {in_words(parent.path)}" if parent and parent.route.path else ""))

"""Where the input of the failing layer came from."""

import ast
from itertools import product
from typing import NamedTuple

from torch import nn

from torchdebug._describe import describe_tensor, is_tensor
from torchdebug._introspect.frames import Frame
from torchdebug._introspect.module_paths import Route, class_name, forward_code, in_words, routes_to
from torchdebug._introspect.peek import is_a, peek, scope_of
from torchdebug._introspect.source import place_of, quoted
from torchdebug._text import listed
from torchdebug._torch_private.module_calls import (
    arguments_before_hooks,
    can_see_hooks,
    children_of,
    forward_hooks,
    has_lost_hooks,
    is_module,
    plain_attributes_of,
    runs_hooks,
)
from torchdebug._torch_private.storages import may_be_written
from torchdebug.errors.bindings import last_set_to, may_have_changed, means_the_same
from torchdebug.errors.failure import Failure
from torchdebug.errors.module_stack import ModuleCall
from torchdebug.errors.nodes import last_with_parameters, node_of

_CHANGE_NOTHING = ("torch.nn.modules.activation", "torch.nn.modules.dropout")
_MOST_HOOKS = 2


class _Source(NamedTuple):
    words: str
    is_unchanged: bool = True
    """Whether nothing but what `words` names can have shaped the value."""


def source_of_input(failure: Failure) -> str:
    """` from head.0 (Flatten)`; ` after` it, if something unseen can have come between; or nothing."""
    if not can_see_hooks():
        return ""
    calls = failure.calls
    value, through = calls[-1].first_argument, ""
    holders: list[Frame] = []
    is_unchanged = True
    for call, parent in zip(reversed(calls), [*reversed(calls[:-1]), None], strict=True):
        position = _position_of(value, call)
        if any(runs_hooks(frame.live) for frame in call.frames):
            given = _given_to(call)
            if position is None or position >= len(given):
                break
            if _form(given[position]) != _form(value):
                hook = _pre_hook_of(call, is_failing=call is calls[-1])
                through += f" from {hook}, which got {_described(given[position])}"
            value = given[position]
            is_unchanged &= not _may_be_hooked_in_place(value, call.module)
        holders += parent.frames if parent else filter(None, [call.caller])
        source = _before(call, parent) if parent and position == 0 else None
        # A module that hands its own input on says nothing about where that came from.
        if not source and parent and _hands_on(parent, value):
            if _is_chain(parent.module):
                value = parent.first_argument
                is_unchanged &= not _may_be_hooked_in_place(value, *children_of(parent.module).values())
            continue
        if source := source or (None if position is None else _in_source(call, parent, position)):
            is_unchanged &= source.is_unchanged and not _may_be_changed_in(holders, value)
            return f"{through} {'from' if is_unchanged else 'after'} {source.words}"
        break
    return through + _nearest_layer(value if through else calls[-1].first_argument, failure)


def _may_be_hooked_in_place(value: object, *modules: nn.Module) -> bool:
    return (is_tensor(value) and may_be_written(value)) and any(
        forward_hooks(each, before=before) or has_lost_hooks(each, before=before)
        for each, before in product(modules, (True, False))
    )


def _may_be_changed_in(frames: list[Frame], value: object) -> bool:
    # A recursion has thousands of frames, and few places.
    places = {(frame.code, frame.instruction): frame for frame in frames if frame.library != "torch"}
    return any(may_have_changed(value, frame) for frame in places.values())


def _nearest_layer(value: object, failure: Failure) -> str:
    node = node_of(value) if is_tensor(value) else None
    nearby = last_with_parameters(node, failure.variables) if node else None
    return f" after {_titled(nearby.path, nearby.modules[-1][1])}" if nearby and nearby.path else ""


def _titled(path: str, module: nn.Module) -> str:
    return f"{in_words(path)} ({class_name(module)})"


def _position_of(value: object, call: ModuleCall) -> int | None:
    return next((index for index, each in enumerate(call.arguments.values()) if each is value), None)


def _given_to(call: ModuleCall) -> tuple[object, ...]:
    return next(filter(None, (arguments_before_hooks(frame.live) for frame in call.frames)), ())


def _form(value: object) -> object:
    """What a layer can object to."""
    if not is_tensor(value):
        return type(value)
    described = describe_tensor(value)
    return described.dtype, described.shape, described.device


def _described(value: object) -> str:
    return str(describe_tensor(value)) if is_tensor(value) else f"a {type(value).__name__}"


def _pre_hook_of(call: ModuleCall, *, is_failing: bool) -> str:
    """A hook may have been removed since it ran."""
    hooks = forward_hooks(call.module, before=True)
    name = hooks[0] if len(hooks) == 1 else "forward pre-hook" + "s" * bool(hooks)
    return f"its {name}" if is_failing else f"the {name} of {in_words(call.path)}"


def _from_module(path: str, module: nn.Module, passed: list[nn.Module]) -> _Source:
    """Whether a hook that has finished changed anything is not known, so this says only that it ran."""
    places = [(module, False), *product(passed, (True, False))]
    hooks = [hook for each, before in places for hook in forward_hooks(each, before=before)]
    is_known = not any(has_lost_hooks(each, before=before) for each, before in places)
    by_way_of = f", by way of {listed(list(dict.fromkeys(hooks)), _MOST_HOOKS)}" if hooks else ""
    return _Source(_titled(path, module) + by_way_of, is_known)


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
    source, passed = None, list[nn.Module]()
    for name, child in children_of(parent.module).items():
        if (path := parent.route.then(Route(name)).path) == call.route.path:
            return source and _from_module(*source, passed)
        if _changes_nothing(child):
            passed.append(child)
        else:
            source, passed = (path, child), []
    return None


def _changes_nothing(module: nn.Module) -> bool:
    is_plain = type(module).__module__ in _CHANGE_NOTHING and "forward" not in plain_attributes_of(module)
    return is_plain and not is_a(module, nn.GLU)


def _in_source(call: ModuleCall, parent: ModuleCall | None, position: int) -> _Source | None:
    """What the calling line passes, or what that variable was last set to."""
    if call.caller is None or call.caller.library == "torch":
        return None
    place, scope = place_of(call.caller), scope_of(call.caller)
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
        return _from_module(parent.route.then(routes[0]).path, maker, [])
    return _Source(quoted(node) + (f" in {in_words(parent.path)}" if parent and parent.route.path else ""))

"""Where the input of the failing layer came from."""

import ast

from torch import nn

from torchdebug._describe import is_tensor
from torchdebug._torch_private.module_calls import children_of, is_module
from torchdebug.errors.backward import last_with_parameters, node_of
from torchdebug.errors.failure import Failure
from torchdebug.errors.module_stack import ModuleCall
from torchdebug.errors.peek import is_a, peek, scope_of
from torchdebug.errors.routes import Route, class_name, in_words, routes_to
from torchdebug.errors.source import last_binding, place_of, quoted

_CHANGE_NOTHING = ("torch.nn.modules.activation", "torch.nn.modules.dropout")


def source_of_input(failure: Failure) -> str:
    """` from head.0 (Flatten)`, or an empty string if it is not known."""
    calls = failure.calls
    tensor = _first_input(calls[-1])
    index = len(calls) - 1
    # A module that hands its own input on says nothing about where that came from.
    while index and not _before(calls[index], calls[index - 1]) and _hands_on(calls[index - 1], tensor):
        index -= 1
    call, parent = calls[index], calls[index - 1] if index else None
    source = (parent and _before(call, parent)) or _in_source(call, parent)
    if not source and is_tensor(tensor) and (node := node_of(tensor)):
        nearby = last_with_parameters(node, failure.variables)
        return (
            f" after {in_words(nearby.path)} ({class_name(nearby.modules[-1][1])})"
            if nearby and nearby.path
            else ""
        )
    return f" from {source}" if source else ""


def _first_input(call: ModuleCall) -> object:
    return next(iter(call.arguments.values()), None)


def _hands_on(call: ModuleCall, tensor: object) -> bool:
    return is_a(call.module, nn.Sequential) or any(value is tensor for value in call.arguments.values())


def _before(call: ModuleCall, parent: ModuleCall) -> str | None:
    """In a `Sequential`: the last module before the call that can have changed the shape or the dtype."""
    if not is_a(parent.module, nn.Sequential) or call.other_paths:
        return None
    source = None
    for name, child in children_of(parent.module).items():
        if (path := parent.route.then(Route(name)).path) == call.route.path:
            return source
        if type(child).__module__ not in _CHANGE_NOTHING or is_a(child, nn.GLU):
            source = f"{in_words(path)} ({class_name(child)})"
    return None


def _in_source(call: ModuleCall, parent: ModuleCall | None) -> str | None:
    """What the calling line passes, or what that variable was last set to."""
    if call.caller is None or call.caller.library == "torch":
        return None
    place, scope = place_of(call.caller), scope_of(call.caller)
    if not (
        isinstance(place.node, ast.Call) and place.node.args and peek(place.node.func, scope) is call.module
    ):
        return None
    node: ast.expr = place.node.args[0]
    if isinstance(node, ast.Starred):
        return None
    if isinstance(node, ast.Name):
        is_rebound = any(last_binding(loop, node.id, (loop.end_lineno or 0) + 1) for loop in place.loops)
        binding = last_binding(place.scope, node.id, place.node.lineno)
        is_in_this_turn = binding and all(binding.lineno > loop.lineno for loop in place.loops)
        is_certain = isinstance(binding, ast.Assign) and (is_in_this_turn or not is_rebound)
        # A binding under an `if` may not have run.
        blocks = [place.scope, *place.blocks]
        if not (is_certain and any(binding in getattr(block, "body", ()) for block in blocks)):
            return None
        assert isinstance(binding, ast.Assign)
        node = binding.value
    maker = peek(node.func, scope) if isinstance(node, ast.Call) else None
    if parent and is_module(maker) and len(routes := routes_to(maker, parent.module)) == 1:
        return f"{in_words(parent.route.then(routes[0]).path)} ({class_name(maker)})"
    return quoted(node) + (f" in {in_words(parent.path)}" if parent and parent.route.path else "")

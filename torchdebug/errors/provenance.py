"""Where the input of the failing layer came from."""

import ast

from torch import nn

from torchdebug._describe import is_tensor
from torchdebug._torch_private.module_calls import children_of, is_module
from torchdebug.errors.failure import Failure
from torchdebug.errors.module_stack import ModuleCall
from torchdebug.errors.nodes import last_with_parameters, node_of
from torchdebug.errors.peek import is_a, peek, scope_of
from torchdebug.errors.routes import Route, class_name, forward_code, in_words, routes_to
from torchdebug.errors.source import Place, place_of, quoted

_CHANGE_NOTHING = ("torch.nn.modules.activation", "torch.nn.modules.dropout")


def source_of_input(failure: Failure) -> str:
    """` from head.0 (Flatten)`, or an empty string if it is not known."""
    calls = failure.calls
    tensor = calls[-1].first_argument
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


def _is_chain(module: nn.Module) -> bool:
    """A subclass of `Sequential` with a `forward` of its own may do anything between its modules."""
    return forward_code(module) is nn.Sequential.forward.__code__


def _hands_on(call: ModuleCall, tensor: object) -> bool:
    return _is_chain(call.module) or any(value is tensor for value in call.arguments.values())


def _before(call: ModuleCall, parent: ModuleCall) -> str | None:
    """In a `Sequential`: the last module before the call that can have changed the shape or the dtype."""
    if not _is_chain(parent.module) or call.other_paths:
        return None
    source = None
    for name, child in children_of(parent.module).items():
        if (path := parent.route.then(Route(name)).path) == call.route.path:
            return source
        if type(child).__module__ not in _CHANGE_NOTHING or is_a(child, nn.GLU):
            source = f"{in_words(path)} ({class_name(child)})"
    return None


def _certain_binding(name: ast.Name, place: Place) -> ast.Assign | None:
    """The assignment that gave `name` its value, if no other can have."""
    stores = [
        (node.lineno, node.col_offset, node)
        for node in (ast.walk(place.scope) if place.scope else ())
        if isinstance(node, ast.Name) and node.id == name.id and isinstance(node.ctx, ast.Store)
    ]
    start = (place.statement.lineno, place.statement.col_offset) if place.statement else (0, 0)
    last = max((store for store in stores if store[:2] < start), key=lambda store: store[:2], default=None)
    if last is None:
        return None
    for loop in place.loops:
        if last[0] < loop.lineno and any(
            loop.lineno <= line <= (loop.end_lineno or 0) for line, *_ in stores
        ):
            return None  # An earlier turn may have replaced it.
    # One under an `if` of its own may not have run.
    around = (each for block in (place.scope, *place.blocks) for each in getattr(block, "body", ()))
    assignments = (each for each in around if isinstance(each, ast.Assign))
    return next((each for each in assignments if any(last[2] in ast.walk(to) for to in each.targets)), None)


def _value_of(name: str, binding: ast.Assign) -> ast.expr:
    """`b` for `y` in `x, y = a, b`."""
    match binding:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            pairs = zip(targets, values, strict=True)
            return next((value for target, value in pairs if ast.unparse(target) == name), binding.value)
    return binding.value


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
        if (binding := _certain_binding(node, place)) is None:
            return None
        node = _value_of(node.id, binding)
    maker = peek(node.func, scope) if isinstance(node, ast.Call) else None
    if parent and is_module(maker) and len(routes := routes_to(maker, parent.module)) == 1:
        return f"{in_words(parent.route.then(routes[0]).path)} ({class_name(maker)})"
    return quoted(node) + (f" in {in_words(parent.path)}" if parent and parent.route.path else "")

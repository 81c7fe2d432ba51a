"""Where the input of the failing layer came from."""

import ast

from torch import nn

from torchdebug._describe import describe_tensor, is_tensor
from torchdebug._text import listed
from torchdebug._torch_private.module_calls import (
    arguments_before_hooks,
    children_of,
    forward_hooks,
    is_module,
    runs_hooks,
)
from torchdebug.errors.failure import Failure
from torchdebug.errors.module_stack import ModuleCall
from torchdebug.errors.nodes import last_with_parameters, node_of
from torchdebug.errors.peek import is_a, peek, scope_of
from torchdebug.errors.routes import Route, class_name, forward_code, in_words, routes_to
from torchdebug.errors.source import Place, place_of, quoted

_CHANGE_NOTHING = ("torch.nn.modules.activation", "torch.nn.modules.dropout")
_MOST_HOOKS = 2


def source_of_input(failure: Failure) -> str:
    """` from head.0 (Flatten)`, or an empty string if it is not known."""
    calls = failure.calls
    value, through = calls[-1].first_argument, ""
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
        source = _before(call, parent) if parent and position == 0 else None
        # A module that hands its own input on says nothing about where that came from.
        if not source and parent and _hands_on(parent, value):
            value = parent.first_argument if _is_chain(parent.module) else value
            continue
        if source := source or (None if position is None else _in_source(call, parent, position)):
            return f"{through} from {source}"
        break
    return through + _nearest_layer(value if through else calls[-1].first_argument, failure)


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


def _by_way_of(hooks: list[str]) -> str:
    """Whether a hook that has finished changed anything is not known, so this says only that it ran."""
    return f", by way of {listed(list(dict.fromkeys(hooks)), _MOST_HOOKS)}" if hooks else ""


def _is_chain(module: nn.Module) -> bool:
    """A subclass of `Sequential` with a `forward` of its own may do anything between its modules."""
    return forward_code(module) is nn.Sequential.forward.__code__


def _hands_on(parent: ModuleCall, value: object) -> bool:
    is_passed = _position_of(value, parent) is not None
    return is_passed or (_is_chain(parent.module) and _form(parent.first_argument) == _form(value))


def _before(call: ModuleCall, parent: ModuleCall) -> str | None:
    """In a `Sequential`: the last module before the call that can have changed the shape or the dtype."""
    if not _is_chain(parent.module) or call.other_paths:
        return None
    source, hooks = None, list[str]()
    for name, child in children_of(parent.module).items():
        if (path := parent.route.then(Route(name)).path) == call.route.path:
            return source and source + _by_way_of(hooks)
        if type(child).__module__ not in _CHANGE_NOTHING or is_a(child, nn.GLU):
            source, hooks = _titled(path, child), []
        else:
            hooks += forward_hooks(child, before=True)
        hooks += forward_hooks(child, before=False)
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


def _in_source(call: ModuleCall, parent: ModuleCall | None, position: int) -> str | None:
    """What the calling line passes, or what that variable was last set to."""
    if call.caller is None or call.caller.library == "torch":
        return None
    place, scope = place_of(call.caller), scope_of(call.caller)
    if not (isinstance(place.node, ast.Call) and peek(place.node.func, scope) is call.module):
        return None
    passed = place.node.args[: position + 1]
    if len(passed) <= position or any(isinstance(each, ast.Starred) for each in passed):
        return None
    node = passed[position]
    if isinstance(node, ast.Name):
        if (binding := _certain_binding(node, place)) is None:
            return None
        node = _value_of(node.id, binding)
    maker = peek(node.func, scope) if isinstance(node, ast.Call) else None
    if parent and is_module(maker) and len(routes := routes_to(maker, parent.module)) == 1:
        source = _titled(parent.route.then(routes[0]).path, maker)
        return source + _by_way_of(forward_hooks(maker, before=False))
    return quoted(node) + (f" in {in_words(parent.path)}" if parent and parent.route.path else "")

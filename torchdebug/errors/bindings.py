"""What a frame's source says about a variable: what it was set to, and whether that has changed since."""

import ast
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import TypeAlias

from torchdebug._describe import is_tensor
from torchdebug._introspect.frames import Frame
from torchdebug._introspect.module_paths import forward_code
from torchdebug._introspect.peek import peek, scope_of
from torchdebug._introspect.source import Place, called_name, place_of
from torchdebug._torch_private.module_calls import children_of, is_module
from torchdebug._torch_private.storages import may_be_written

Position: TypeAlias = tuple[int, int]

_RESHAPES = frozenset(
    {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"}
    | {"resize_", "resize_as_", "as_strided_", "set_"}
)
_INNER_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def last_set_to(name: str, place: Place) -> ast.expr | None:
    """The expression that gave `name` its value, if no other can have. `b` for `y` in `x, y = a, b`."""
    match binding := _certain_binding(name, place):
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values) as whole) if len(targets) == len(values):
            pairs = zip(targets, values, strict=True)
            return next((value for target, value in pairs if ast.unparse(target) == name), whole)
    return binding.value if binding else None


def means_the_same(expression: ast.expr, place: Place) -> bool:
    """False for `layers[i]` if `i` was assigned between there and `place`."""
    parts = {ast.unparse(part) for part in ast.walk(expression) if isinstance(part, ast.Name | ast.Attribute)}
    return not any(_is_store(node) and ast.unparse(node) in parts for node in _since(expression, place))


def may_have_changed(value: object, frame: Frame) -> bool:
    """Whether `frame` can have changed a tensor's form in place, as `x.t_()` does, before passing it on."""
    if not is_tensor(value):
        return False
    place, scope, is_written = place_of(frame), scope_of(frame), may_be_written(value)
    if place.node is None:
        return is_written
    names = {each.id for each in ast.walk(place.node) if isinstance(each, ast.Name)}
    for name in (name for name in names if scope.get(name) is value):
        for node in _since(last_set_to(name, place), place):
            # Setting `.data` leaves no mark on the tensor.
            if isinstance(node, ast.Attribute) and node.attr == "data" and _is_store(node):
                return True
            if isinstance(node, ast.Call):
                code = _users_code(peek(node.func, scope))
                can_reshape = code or called_name(node) in _RESHAPES or "out" in _keywords(node)
                if (can_reshape and is_written) or (code and "data" in code.co_names):
                    return True
    return False


def _keywords(call: ast.Call) -> set[str | None]:
    return {keyword.arg for keyword in call.keywords}


def _users_code(callee: object) -> CodeType | None:
    """None for torch's own functions and plain layers, which leave their arguments' form alone."""
    if is_module(callee):
        is_torchs = type(callee).__module__.startswith("torch.") and not children_of(callee)
        return None if is_torchs else forward_code(callee)
    function = callee.__func__ if type(callee) is MethodType else callee
    if type(function) is not FunctionType or str(function.__module__).partition(".")[0] == "torch":
        return None
    return function.__code__


def _since(earlier: ast.expr | None, place: Place) -> Iterator[ast.expr]:
    """What can have been evaluated between `earlier`, or else the start of the scope, and `place`."""
    start = _end_of(earlier) if earlier else (0, 0)
    repeats = [loop for loop in place.loops if _start_of(loop) >= start]
    end = _end_of(repeats[0]) if repeats else _end_of(place.node)
    for node in ast.walk(place.scope) if place.scope else ():
        if isinstance(node, ast.expr) and start <= _start_of(node) < end and node not in place.nodes:
            yield node


def _certain_binding(name: str, place: Place) -> ast.Assign | None:
    if place.scope is None or place.statement is None or _is_rebound_unseen(name, place.scope, place):
        return None
    stores = [
        node
        for node in ast.walk(place.scope)
        if isinstance(node, ast.Name) and node.id == name and _is_store(node)
    ]
    start = _start_of(place.statement)
    if (
        last := max((each for each in stores if _start_of(each) < start), key=_start_of, default=None)
    ) is None:
        return None
    for loop in place.loops:
        inside = (_start_of(loop) <= _start_of(each) < _end_of(loop) for each in stores)
        if last.lineno < loop.lineno and any(inside):
            return None  # An earlier turn may have replaced it.
    assignments = (each for each in _sure_to_have_run(place) if isinstance(each, ast.Assign))
    return next((each for each in assignments if any(last in ast.walk(to) for to in each.targets)), None)


def _is_rebound_unseen(name: str, scope: ast.AST, place: Place) -> bool:
    """By a lambda or a comprehension around `place`, by `:=`, or by another function."""
    for node in (part for each in place.nodes if isinstance(each, _INNER_SCOPES) for part in ast.walk(each)):
        if (isinstance(node, ast.arg) and node.arg == name) or (
            _is_store(node) and ast.unparse(node) == name
        ):
            return True
    return any(
        (isinstance(node, ast.NamedExpr) and node.target.id == name)
        or (isinstance(node, ast.Nonlocal | ast.Global) and name in node.names)
        for node in ast.walk(scope)
    )


def _sure_to_have_run(place: Place) -> Iterator[ast.AST]:
    """The statements above `place` in its own branch of each block around it."""
    for block, inner in pairwise(place.nodes):
        for _, children in ast.iter_fields(block):
            if isinstance(children, list) and inner in children:
                yield from children[: children.index(inner)]


def _is_store(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _start_of(node: ast.stmt | ast.expr) -> Position:
    return node.lineno, node.col_offset


def _end_of(node: ast.AST | None) -> Position:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)

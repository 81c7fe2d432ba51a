"""Reads from a frame's source which assignment gave a variable its current value."""

import ast
from collections.abc import Iterator
from itertools import pairwise
from typing import TypeAlias

from torchdebug._introspect.source import SourcePosition

Position: TypeAlias = tuple[int, int]

_INNER_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def last_set_to(name: str, place: SourcePosition) -> ast.expr | None:
    """The expression that gave `name` its value, if no other can have. `b` for `y` in `x, y = a, b`."""
    match binding := _certain_binding(name, place):
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values) as whole) if len(targets) == len(values):
            pairs = zip(targets, values, strict=True)
            return next((value for target, value in pairs if ast.unparse(target) == name), whole)
    return binding.value if binding else None


def means_the_same(expression: ast.expr, place: SourcePosition) -> bool:
    """False for `layers[i]` if `i` was assigned between there and `place`."""
    parts = {ast.unparse(part) for part in ast.walk(expression) if isinstance(part, ast.Name | ast.Attribute)}
    return not any(_is_store(node) and ast.unparse(node) in parts for node in _since(expression, place))


def _since(earlier: ast.expr | None, place: SourcePosition) -> Iterator[ast.expr]:
    """What can have been evaluated between `earlier`, or else the start of the scope, and `place`."""
    start = _end_of(earlier) if earlier else (0, 0)
    repeats = [loop for loop in place.loops if _start_of(loop) >= start]
    end = _end_of(repeats[0]) if repeats else _end_of(place.node)
    if place.scope:
        for node in ast.walk(place.scope):
            if isinstance(node, ast.expr) and start <= _start_of(node) < end and node not in place.nodes:
                yield node


def _certain_binding(name: str, place: SourcePosition) -> ast.Assign | None:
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
            return None  # An earlier iteration may have replaced it.
    assignments = (each for each in _sure_to_have_run(place) if isinstance(each, ast.Assign))
    return next((each for each in assignments if any(last in ast.walk(to) for to in each.targets)), None)


def _is_rebound_unseen(name: str, scope: ast.AST, place: SourcePosition) -> bool:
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


def _sure_to_have_run(place: SourcePosition) -> Iterator[ast.AST]:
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

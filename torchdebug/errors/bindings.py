"""What a frame's source says about a variable: what it was set to, and whether that has changed since."""

import ast
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType

from torchdebug._describe import is_tensor
from torchdebug._torch_private.storages import may_be_written
from torchdebug.errors.frames import Frame
from torchdebug.errors.peek import is_a, peek, scope_of
from torchdebug.errors.source import Place, place_of


def last_set_to(name: str, place: Place) -> ast.expr | None:
    """The expression that gave `name` its value, if no other can have. `b` for `y` in `x, y = a, b`."""
    match binding := _certain_binding(name, place):
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values) as whole) if len(targets) == len(values):
            pairs = zip(targets, values, strict=True)
            return next((value for target, value in pairs if ast.unparse(target) == name), whole)
    return binding.value if binding else None


def may_have_changed(value: object, frame: Frame) -> bool:
    """Whether `frame` can have changed a tensor in place, as `x.t_()` does, before it passed it on."""
    if not is_tensor(value):
        return False
    place, scope = place_of(frame), scope_of(frame)
    uses = list(_uses(value, place, scope))
    is_handled = bool(uses) or not place.nodes
    return (is_handled and may_be_written(value)) or any(_can_set_data(use, scope) for use in uses)


def _can_set_data(use: ast.AST, scope: Mapping[str, object]) -> bool:
    """`x.data = ...`, here or in a function that is given `x`, leaves no mark on the tensor."""
    if isinstance(use, ast.Attribute):
        return isinstance(use.ctx, ast.Store)
    return isinstance(use, ast.Call) and is_a(peek(use.func, scope), FunctionType, MethodType)


def _uses(value: object, place: Place, scope: Mapping[str, object]) -> Iterator[ast.AST]:
    """The finished expressions in which a name stood for `value`."""
    if place.scope is None or place.statement is None:
        return
    end = _end_of(place.loops[0] if place.loops else place.statement)
    starts: dict[str, tuple[int, int]] = {}
    for use in ast.walk(place.scope):
        for name in () if use in place.nodes else ast.iter_child_nodes(use):
            if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Load) and scope.get(name.id) is value:
                if name.id not in starts:
                    binding = _certain_binding(name.id, place)
                    starts[name.id] = _end_of(binding) if binding else (0, 0)
                if starts[name.id] <= (name.lineno, name.col_offset) < end:
                    yield use


def _end_of(statement: ast.stmt) -> tuple[int, int]:
    return statement.end_lineno or 0, statement.end_col_offset or 0


def _certain_binding(name: str, place: Place) -> ast.Assign | None:
    stores = [
        (node.lineno, node.col_offset, node)
        for node in (ast.walk(place.scope) if place.scope else ())
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)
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

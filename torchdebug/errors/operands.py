"""The values in a failing statement, under the names that it gives them."""

import ast
from collections.abc import Iterator, Mapping, Sequence

import torch

from torchdebug._introspect.frames import Frame
from torchdebug._introspect.peek import UNKNOWN, peek, scope_of
from torchdebug._introspect.source import SourcePosition, called_name, statements_of, targets_of
from torchdebug._torch_private.dispatch import has_own_dispatch, unobserved
from torchdebug._util.describe import is_tensor
from torchdebug.errors.variables import is_hidden

_LONGEST_STRING = 40
_KEEP_SHAPE = frozenset(
    {"float", "double", "half", "long", "int", "bool", "to", "cpu", "cuda", "type_as", "contiguous"}
    | {"clone", "detach", "abs", "exp", "log", "sqrt", "square", "relu", "sigmoid", "tanh", "softmax"}
)


def is_simple(value: object) -> bool:
    """Whether `value` is a number or a short string, whose `repr` is safe and brief."""
    if type(value) is str:
        return len(value) <= _LONGEST_STRING
    return type(value) is float or (type(value) is int and value.bit_length() <= 64)


def values_in(nodes: Sequence[ast.AST], scope: Mapping[str, object]) -> dict[str, object]:
    """What each longest chain of names, attributes and items stands for, where that is known."""
    found: dict[str, object] = {}
    pending = list(reversed(nodes))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Lambda) or isinstance(getattr(node, "ctx", None), ast.Store):
            if not isinstance(node, ast.Subscript):
                continue
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            is_part_of_tensor = not isinstance(node, ast.Name) and is_tensor(peek(_base(node), scope))
            value = UNKNOWN if is_part_of_tensor else peek(node, scope)
            if value is not UNKNOWN and not is_hidden(name := ast.unparse(node)):
                found[name] = value
                continue
        pending += reversed(list(ast.iter_child_nodes(node)))
    return found


def statement_values(frame: Frame, place: SourcePosition) -> dict[str, object]:
    nodes: list[ast.AST] = list(place.expressions)
    # The target of `+=` is read as well as written.
    if isinstance(place.statement, ast.AugAssign) and nodes[0] is place.statement.target:
        nodes[0] = ast.parse(ast.unparse(place.statement.target), mode="eval").body
    return values_in(nodes, scope_of(frame))


def loop_counters(frame: Frame, place: SourcePosition) -> dict[str, object]:
    """The simple variables of the loops around the statement, and those that the loops count up by one."""
    names = []
    for loop in place.loops:
        names += targets_of(loop)
        for statement in statements_of(loop):
            match statement:
                case ast.AugAssign(ast.Name(name), ast.Add(), ast.Constant(1)):
                    names.append(name)
    for generator in (each for node in place.nodes for each in getattr(node, "generators", ())):
        names += [node.id for node in ast.walk(generator.target) if isinstance(node, ast.Name)]
    scope = scope_of(frame)
    return {name: scope[name] for name in names if is_simple(scope.get(name)) and not is_hidden(name)}


def operands_of(node: ast.AST | None) -> list[ast.expr]:
    """What the operation `node` was applied to."""
    match node:
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right) | ast.Compare(left, _, [right]):
            return [left, right]
        case ast.Subscript(value, key):
            return [value, *_flattened([key])]
        case ast.Call(function, arguments, keywords):
            receiver = [function.value] if isinstance(function, ast.Attribute) else []
            return list(_flattened([*receiver, *arguments, *(keyword.value for keyword in keywords)]))
    return []


def same_shaped(node: ast.expr, scope: Mapping[str, object]) -> ast.expr:
    """`mask` for `~mask`, `mask == 0` or `mask.float()`."""
    match node:
        case ast.UnaryOp(_, inner) | ast.Compare(inner, _, [ast.Constant()]):
            return same_shaped(inner, scope)
        case ast.BinOp(left, _, right) if type(peek(right, scope)) in (int, float):
            return same_shaped(left, scope)
        case ast.BinOp(left, _, right) if type(peek(left, scope)) in (int, float):
            return same_shaped(right, scope)
        case ast.Call(ast.Attribute(inner)) if called_name(node) in _KEEP_SHAPE:
            return same_shaped(inner, scope)
    return node


def _flattened(nodes: Sequence[ast.expr]) -> Iterator[ast.expr]:
    for node in nodes:
        yield from node.elts if isinstance(node, ast.List | ast.Tuple) else [node]


def _base(node: ast.Attribute | ast.Subscript) -> ast.expr:
    """`x` for `x.T`, `x[0]` and `x.shape[0]`."""
    inner = node.value
    return inner.value if isinstance(inner, ast.Attribute) and inner.attr == "shape" else inner


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether one is the other, or both are views of one storage."""
    with unobserved():
        is_plain = all(
            each.layout is torch.strided and not has_own_dispatch(each) for each in (first, second)
        )
        return first is second or (is_plain and first.untyped_storage() is second.untyped_storage())

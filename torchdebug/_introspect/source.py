"""The syntax around the place where a frame stopped. Needs no torch."""

import ast
import dis
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, pairwise
from types import CodeType
from typing import TypeAlias

from torchdebug._introspect.frames import Frame

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
Span: TypeAlias = tuple[int, int, int, int]
"""The first line and its column, the last line and its column. Columns count UTF-8 bytes."""

_LONGEST_QUOTE = 70
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class SourcePosition:
    """Where a frame stopped: every node around the instruction, outermost first. Empty without source."""

    nodes: tuple[ast.AST, ...]

    @property
    def node(self) -> ast.AST | None:
        """What was being evaluated."""
        return self.nodes[-1] if self.nodes else None

    @property
    def statement(self) -> ast.stmt | None:
        return next((node for node in reversed(self.nodes) if isinstance(node, ast.stmt)), None)

    @property
    def scope(self) -> ast.AST | None:
        """The function, or the whole cell or file."""
        scopes = [node for node in self.nodes if isinstance(node, (ast.Module, *_DEFINITIONS))]
        return scopes[-1] if scopes else None

    @property
    def blocks(self) -> list[ast.stmt]:
        """The compound statements of this scope that the statement is inside, outermost first."""
        inside = self.nodes[self.nodes.index(self.scope) + 1 :] if self.scope else ()
        return [node for node in inside if isinstance(node, ast.stmt)][:-1]

    @property
    def loops(self) -> list[ast.For | ast.While]:
        return [block for block in self.blocks if isinstance(block, ast.For | ast.While)]

    @property
    def guard(self) -> ast.If | None:
        """The `if` that led to this statement, where that is a `raise`."""
        block = self.blocks[-1] if self.blocks else None
        return block if isinstance(self.statement, ast.Raise) and isinstance(block, ast.If) else None

    @property
    def expressions(self) -> list[ast.expr]:
        """The expressions of the statement itself, after the test of the `if` that led to a `raise`."""
        if lambdas := [node for node in self.nodes[:-1] if isinstance(node, ast.Lambda)]:
            return [lambdas[-1].body]
        own = [] if self.statement is None else list(expressions_of(self.statement))
        return [self.guard.test, *own] if self.guard else own


def place_of(frame: Frame) -> SourcePosition:
    span = span_of(frame)
    node: ast.AST | None = _parse(source_of(frame.code))
    nodes = []
    while node is not None and span is not None:
        nodes.append(node)
        node = _child_around(node, span)
    return SourcePosition(tuple(nodes))


def span_of(frame: Frame) -> Span | None:
    """Return the range of source of the instruction at which the frame stopped."""
    positions = next(islice(frame.code.co_positions(), max(frame.instruction, 0) // 2, None), None)
    first, last, start, end = positions or (None,) * 4
    if first is None or last is None or start is None or end is None:
        return None
    return first, start, last, end


def is_raising(frame: Frame) -> bool:
    """Whether the frame stopped at a `raise` or an `assert`, and not inside something that it called."""
    return dis.opname[frame.code.co_code[frame.instruction]] in ("RAISE_VARARGS", "RERAISE")


def source_of(code: CodeType) -> str:
    return "".join(linecache.getlines(code.co_filename))


def definition_of(code: CodeType) -> Function | None:
    tree = _parse(source_of(code))
    for node in statements_of(tree, nested=True):
        if isinstance(node, Function) and node.name == code.co_name:
            first = min(part.lineno for part in (node, *node.decorator_list))
            if first == code.co_firstlineno:
                return node
    return None


def statements_of(block: ast.AST | None, *, nested: bool = False) -> Iterator[ast.stmt]:
    """Every statement inside `block` in source order; those of inner definitions only if `nested`."""
    for field in _BLOCKS:
        children = getattr(block, field, ())
        if isinstance(children, list):
            for child in children:
                if isinstance(child, ast.stmt):
                    yield child
                if nested or not isinstance(child, _DEFINITIONS):
                    yield from statements_of(child, nested=nested)


def expressions_of(statement: ast.stmt) -> Iterator[ast.expr]:
    """What `statement` evaluates, apart from the statements in its body."""
    for child in ast.iter_child_nodes(statement):
        if isinstance(child, ast.withitem):
            yield child.context_expr
        elif isinstance(child, ast.expr):
            yield child


def targets_of(statement: ast.stmt) -> list[str]:
    """What `statement` binds, as it is written: `x`, `self.state`."""
    pending: list[ast.expr] = []
    if isinstance(statement, ast.Assign):
        pending = list(statement.targets)
    elif isinstance(statement, ast.AugAssign | ast.AnnAssign | ast.For):
        pending = [statement.target]
    targets = []
    while pending:
        target = pending.pop(0)
        if isinstance(target, ast.Tuple | ast.List):
            pending[:0] = target.elts
        else:
            targets.append(ast.unparse(target))
    return targets


def last_binding(scope: ast.AST | None, name: str, before: int) -> ast.stmt | None:
    """The last statement above line `before` that binds `name`."""
    above = [each for each in statements_of(scope) if each.lineno < before]
    return next((statement for statement in reversed(above) if name in targets_of(statement)), None)


def assigned_value(name: str, place: SourcePosition) -> ast.expr | None:
    """Return the right side of the plain assignment that gave `name` its value at `place`, if one did."""
    for block, inner in reversed(list(pairwise(place.nodes))):
        above = []
        for _, children in ast.iter_fields(block):
            if isinstance(children, list) and inner in children:
                above = children[: children.index(inner)]
        for statement in reversed(above):
            if isinstance(statement, ast.Assign) and targets_of(statement) == [name]:
                return statement.value
            if _binds(statement, name):
                return None
        # A loop or a comprehension may have rebound the name, and a function starts a new scope.
        is_repeated = isinstance(block, ast.For | ast.While) or hasattr(block, "generators")
        if (is_repeated and _binds(block, name)) or block is place.scope or isinstance(block, ast.Lambda):
            return None
    return None


def _binds(node: ast.AST, name: str) -> bool:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return any(each.id == name and isinstance(each.ctx, ast.Store) for each in names)


def called_name(node: ast.AST | None) -> str | None:
    """`cat` for `torch.cat(...)`, and `view` for `x.view(...)`."""
    function = node.func if isinstance(node, ast.Call) else None
    if isinstance(function, ast.Attribute):
        return function.attr
    return function.id if isinstance(function, ast.Name) else None


def quoted(node: ast.AST) -> str:
    """The code in backticks, cut to a length that fits in a sentence."""
    text = ast.unparse(node).partition("\n")[0]
    return f"`{text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + '...'}`"


def _child_around(node: ast.AST, span: Span) -> ast.AST | None:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.expr | ast.keyword | ast.ExceptHandler):
            end = (child.end_lineno or 0, child.end_col_offset or 0)
            if (child.lineno, child.col_offset) <= span[:2] and span[2:] <= end:
                return child
        elif _child_around(child, span) is not None:  # A `with` item or the like, which has no position.
            return child
    return None


@lru_cache(maxsize=16)
def _parse(source: str) -> ast.Module | None:
    with warnings.catch_warnings(action="ignore"):  # The compiler has given them once already.
        try:
            return ast.parse(source) if source else None
        except (SyntaxError, ValueError, RecursionError):
            return None

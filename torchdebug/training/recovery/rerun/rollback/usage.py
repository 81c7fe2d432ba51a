"""Which names a piece of code reads, rebinds and changes in place."""

import ast
import dis
import inspect
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from types import CodeType

LAST_ITEMS = 8
# `append` and `extend` are missing: they can be undone from the old length alone.
_MUTATORS = frozenset(
    {"add", "appendleft", "clear", "discard", "fill", "insert", "pop", "popitem", "popleft", "remove"}
    | {"move_to_end", "reverse", "rotate", "setdefault", "sort", "subtract", "update"}
)
_CHANGE_FIRST_ARGUMENT = frozenset(
    {"at", "copyto", "heapify", "heappop", "heappush", "heappushpop", "heapreplace", "insort", "shuffle"}
)
# What is inside these runs later, perhaps after the cell has ended.
_DEFERRED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)


@dataclass(frozen=True)
class Usage:
    read: frozenset[str] = frozenset()
    """Names whose value from before the code ran may be used."""
    assigned: frozenset[str] = frozenset()
    mutated: frozenset[str] = frozenset()
    """Names and attributes whose object the code seems to change in place; see `items_of` and `growth_of`."""
    advanced: frozenset[str] = frozenset()
    """Names that are only ever passed to `next`."""
    rewritten: frozenset[str] = frozenset()
    """Those of `mutated` that may change as a whole, as in `x += 1`, and not only as in `x[i] = 1`."""
    indexed: frozenset[str] = frozenset()
    """Those of `mutated` that are changed through any index but the last few, such as `-1`."""
    mentioned: frozenset[str] = frozenset()
    """Every name, attribute and string in the code."""
    method: str = ""
    """The name of a method that runs only if other code mentions it."""

    def rebinding(self, names: Iterable[str]) -> "Usage":
        """With `names` restored whatever the code does, as a split batch needs."""
        return replace(self, read=self.read.union(names), assigned=self.assigned.union(names))


def usage_of_statements(statements: Sequence[ast.stmt]) -> Usage:
    nodes = [node for statement in statements for node in ast.walk(statement)]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    in_next = {call.args[0] for call in next_calls(statements)}
    elsewhere = {name.id for name in names if name not in in_next and isinstance(name.ctx, ast.Load)}
    read: set[str] = set()
    _find_reads(statements, set(), read)
    assigned = frozenset(name.id for name in names if not isinstance(name.ctx, ast.Load))
    captures = (node.name for node in nodes if isinstance(node, ast.MatchAs | ast.MatchStar))
    assigned = assigned.union(filter(None, captures))
    advanced = frozenset(name.id for name in names if name in in_next) - elsewhere
    return replace(_changes(nodes), read=frozenset(read), assigned=assigned, advanced=advanced)


@lru_cache(maxsize=1024)
def usage_of_function(code: CodeType) -> Usage:
    """Of global names. Without its source, what a function changes in place is left to the version checks."""
    instructions = list(_instructions(code))
    read = frozenset(each.argval for each in instructions if each.opname.endswith("_GLOBAL"))
    assigned = frozenset(
        each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
    )
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError, TypeError):
        nodes = []
    usage = _changes(nodes)
    name = code.co_name
    is_method = code.co_varnames[:1] == ("self",) and name != "forward" and not name.startswith("__")
    return replace(
        usage,
        read=read,
        assigned=assigned,
        mentioned=usage.mentioned.union(code.co_names),
        method=name if is_method else "",
    )


def items_of(name: str) -> str:
    """How `Usage.mutated` says that it is an item of the container that changes."""
    return f"{name}[]"


def growth_of(name: str) -> str:
    """How `Usage.mutated` says that an item of a container is only appended to."""
    return f"{name}.append"


def next_calls(trees: Iterable[ast.AST]) -> Iterator[ast.Call]:
    """Those that run as part of these statements, and so can be replayed."""
    for tree in trees:
        if not isinstance(tree, _DEFERRED):
            yield from next_calls(ast.iter_child_nodes(tree))
        match tree:
            case ast.Call(func=ast.Name(id="next"), args=[_, *_]):
                yield tree


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _find_reads(statements: Sequence[ast.stmt], bound: set[str], read: set[str]) -> None:
    """`bound` holds what is surely assigned by now. Keeping its old value would only pin memory."""
    for statement in statements:
        match statement:
            case ast.With(items=items, body=body):
                read |= _loads(items) - bound
                bound |= _stores(item.optional_vars for item in items if item.optional_vars)
                _find_reads(body, bound, read)
            case ast.If(test=test, body=body, orelse=orelse) | ast.While(test=test, body=body, orelse=orelse):
                read |= _loads([test]) - bound
                one = set(bound)
                other = set(bound)
                _find_reads(body, one, read)
                _find_reads(orelse, other, read)
                bound |= one & other if isinstance(statement, ast.If) else set()
            case ast.For(target=target, iter=iterable, body=body, orelse=orelse):
                read |= _loads([iterable, target]) - bound
                _find_reads(body, bound | _stores([target]), read)
                _find_reads(orelse, set(bound), read)
            case ast.Try(body=body, handlers=handlers, orelse=orelse, finalbody=final):
                read |= _loads(handlers) - bound
                _find_reads([*body, *orelse], set(bound), read)
                _find_reads(final, bound, read)
            case _:
                read |= _loads([statement]) - bound
                bound |= _stores(statement.targets) if isinstance(statement, ast.Assign) else set()


def _loads(trees: Iterable[ast.AST]) -> set[str]:
    nodes = [node for tree in trees for node in ast.walk(tree)]
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    names = (node for node in nodes if isinstance(node, ast.Name))
    return {name.id for name in names if not isinstance(name.ctx, ast.Store) or name in updated}


def _stores(trees: Iterable[ast.AST]) -> set[str]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _changes(nodes: Sequence[ast.AST]) -> Usage:
    """The fields of `Usage` that are found in the same way for statements and for a function."""
    targets: list[ast.expr] = []
    items: list[ast.Subscript] = []
    grown: list[str] = []
    for node in nodes:
        match node:
            case (
                ast.AugAssign(target=target)
                | ast.Subscript(value=target, ctx=ast.Del())
                | ast.Subscript(value=target, ctx=ast.Store(), slice=ast.Slice(None, None))
            ):
                targets.append(target)
            case ast.Subscript(ctx=ast.Store()):
                items.append(node)
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=[target, *_]) if (
                name in _CHANGE_FIRST_ARGUMENT
            ):
                targets.append(target)
            case ast.keyword(arg="out", value=target):
                targets.append(target)
            case ast.Attribute(value=ast.Subscript() as target, attr="append" | "extend"):
                targets.append(target.value)  # A defaultdict may gain the key.
                grown += map(growth_of, _way_to(target)[-1:])
            case ast.Attribute(value=target, attr=method) if method in _MUTATORS or method.endswith("_"):
                targets.append(target)
    changed = [*targets, *(item.value for item in items)]
    steps = (node for target in (*targets, *items) for node in ast.walk(target))
    texts = (getattr(node, field, None) for node in nodes for field in ("id", "attr", "value"))
    return Usage(
        mutated=frozenset([*grown, *(name for target in changed for name in _way_to(target))]),
        rewritten=_last_steps(targets),
        indexed=_last_steps(
            [item.value for item in items]
            + [node.value for node in steps if isinstance(node, ast.Subscript) and not _is_last(node.slice)]
        ),
        mentioned=frozenset(text for text in texts if isinstance(text, str)),
    )


def _is_last(index: ast.expr) -> bool:
    match index:
        case ast.UnaryOp(ast.USub(), ast.Constant(int(back))):
            return 0 < back <= LAST_ITEMS
    return False


def _last_steps(targets: Iterable[ast.expr]) -> frozenset[str]:
    return frozenset(name for target in targets for name in _way_to(target)[-1:])


def _way_to(target: ast.expr) -> list[str]:
    """`x`, `x[]` and `x[][]` for `x[0][1]`. Any of them may be a tensor, of which the rest are views."""
    match target:
        case ast.Subscript(value=inner):
            way = _way_to(inner)
            return [*way, *map(items_of, way[-1:])]
        case ast.Attribute(value=inner, attr="data" | "loc" | "iloc" | "at"):
            return _way_to(inner)
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return [name]
    return []

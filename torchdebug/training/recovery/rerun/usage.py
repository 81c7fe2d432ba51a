"""Which global names, attributes and modules a piece of the user's code uses."""

import ast
import dis
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from types import CodeType


@dataclass(frozen=True)
class Usage:
    read: frozenset[str] = frozenset()
    """The names whose value from before the code ran may be used."""
    assigned: frozenset[str] = frozenset()
    lookups: tuple[str, ...] = ()
    """The names and attributes that the code looks up, in order. An attribute starts with a dot."""
    imports: frozenset[str] = frozenset()
    """The modules that it imports. A relative import has lost its dots."""


def usage_of_statements(statements: Sequence[ast.stmt], inputs: Iterable[str] = ()) -> Usage:
    """`inputs` are names that count as both read and assigned, whatever the statements do."""
    read = set(inputs)
    assigned = set(inputs)
    imports: set[str] = set()
    _find_reads(statements, set(), read)
    for statement in statements:
        for node in ast.walk(statement):
            match node:
                case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
                    assigned.add(name)
                case ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
                    assigned.add(name)
                case ast.Import(names=aliases):
                    imports.update(alias.name for alias in aliases)
                case ast.ImportFrom(module=str(name)):
                    imports.add(name)
    lookups = tuple(name for statement in statements for name in _lookups(statement))
    return Usage(frozenset(read), frozenset(assigned), lookups, frozenset(imports))


@lru_cache(maxsize=1024)
def usage_of_function(code: CodeType) -> Usage:
    """Every global that the function or a nested one mentions counts as read."""
    read = set()
    lookups = []
    imports = set()
    for instruction in _instructions(code):
        if instruction.opname.endswith("_GLOBAL"):
            read.add(instruction.argval)
            lookups.append(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            lookups.append(f".{instruction.argval}")
        elif instruction.opname == "IMPORT_NAME":
            imports.add(instruction.argval)
    return Usage(frozenset(read), lookups=tuple(lookups), imports=frozenset(imports))


def reads_gradients_before_backward(usage: Usage, functions: Mapping[str, Usage]) -> bool:
    """Return whether the code comes to a `.grad` before a `.backward`, going into `functions` by name."""
    unvisited = dict(functions)
    pending = _without_other_grads(usage.lookups)
    while pending:
        name = pending.pop(0)
        if name in (".grad", ".backward"):
            return name == ".grad"
        if function := unvisited.pop(name.lstrip("."), None):
            pending = _without_other_grads(function.lookups) + pending
    return False


def _without_other_grads(lookups: Sequence[str]) -> list[str]:
    """Leave out `autograd.grad`, and the `.grad` of code that zeroes gradients by hand."""
    kept = []
    for previous, name in pairwise(["", *lookups]):
        if name != ".grad" or not (previous.endswith("autograd") or ".zero_" in lookups):
            kept.append(name)
    return kept


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions, with those of a nested function where it is defined."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


def _lookups(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        yield from _lookups(child)
    match node:
        case ast.Name(id=name, ctx=ast.Load()):
            yield name
        case ast.Attribute(attr=name, ctx=ast.Load()):
            yield f".{name}"


def _find_reads(statements: Sequence[ast.stmt], bound: set[str], read: set[str]) -> None:
    """Add to `read` the names that may be used before they are assigned. `bound` holds the assigned ones."""
    for statement in statements:
        match statement:
            case ast.With(items=items, body=body):
                read |= _loads(items) - bound
                bound |= _stores(item.optional_vars for item in items if item.optional_vars)
                _find_reads(body, bound, read)
            case ast.If(test=test, body=body, orelse=orelse) | ast.While(test=test, body=body, orelse=orelse):
                read |= _loads([test]) - bound
                bound_in_body = set(bound)
                bound_in_else = set(bound)
                _find_reads(body, bound_in_body, read)
                _find_reads(orelse, bound_in_else, read)
                if isinstance(statement, ast.If):
                    bound |= bound_in_body & bound_in_else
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
                if isinstance(statement, ast.Assign):
                    bound |= _stores(statement.targets)


def _loads(trees: Iterable[ast.AST]) -> set[str]:
    nodes = [node for tree in trees for node in ast.walk(tree)]
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    names = (node for node in nodes if isinstance(node, ast.Name))
    return {name.id for name in names if not isinstance(name.ctx, ast.Store) or name in updated}


def _stores(trees: Iterable[ast.AST]) -> set[str]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}

"""Which global names a piece of the user's code reads and assigns."""

import ast
import dis
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType


@dataclass(frozen=True)
class Usage:
    read: frozenset[str] = frozenset()
    """The names whose value from before the code ran may be used."""
    assigned: frozenset[str] = frozenset()
    attributes: frozenset[str] = frozenset()
    """The attributes that the code looks up, on any object."""


def usage_of_statements(statements: Sequence[ast.stmt], inputs: Iterable[str] = ()) -> Usage:
    """`inputs` are names that count as both read and assigned, whatever the statements do."""
    read = set(inputs)
    assigned = set(inputs)
    attributes = set()
    _find_reads(statements, set(), read)
    for statement in statements:
        for node in ast.walk(statement):
            match node:
                case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
                    assigned.add(name)
                case ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
                    assigned.add(name)
                case ast.Attribute(attr=name):
                    attributes.add(name)
    return Usage(frozenset(read), frozenset(assigned), frozenset(attributes))


@lru_cache(maxsize=1024)
def usage_of_function(code: CodeType) -> Usage:
    """Every global that the function or a nested one mentions counts as read."""
    instructions = list(_instructions(code))
    read = frozenset(each.argval for each in instructions if each.opname.endswith("_GLOBAL"))
    attributes = frozenset(each.argval for each in instructions if each.opname.endswith(("_ATTR", "_METHOD")))
    return Usage(read, attributes=attributes)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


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

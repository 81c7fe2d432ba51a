"""An out-of-memory error that the user's own code raises is a drill, a way to try recovery out.

The flag or counter that makes it fire only once must survive the rollback, or it would fire again.
"""

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

from torch import nn

from torchdebug._introspect.frames import frames_of
from torchdebug._introspect.source import definition_of, place_of, statements_of
from torchdebug.training.rollback.kinds import attributes_of
from torchdebug.training.rollback.usage import usage_of_statements


@dataclass(frozen=True)
class Triggers:
    """What a rollback leaves alone. The step may well have a `count` of its own, so a name is not enough."""

    names: frozenset[str] = frozenset()
    """Of variables and attributes."""
    tables: frozenset[int] = frozenset()
    """The ids of the attribute dicts in which those names count."""
    rebound: frozenset[str] = frozenset()
    """The variables that the drill itself changes."""

    def __or__(self, other: "Triggers") -> "Triggers":
        return Triggers(self.names | other.names, self.tables | other.tables, self.rebound | other.rebound)


def triggers_of(error: BaseException) -> Triggers:
    """What decided to raise `error`. Empty if torch raised it."""
    frames = frames_of(error.__traceback__)
    if not frames or frames[-1].library is not None:
        return Triggers()
    place = place_of(frames[-1])
    if not isinstance(place.statement, ast.Raise) or place.scope is None:
        return Triggers()
    guards = [block for block in place.blocks if isinstance(block, ast.If)]
    beside = [each for guard in guards[-1:] for each in guard.body if not isinstance(each, ast.Raise)]
    tests: list[ast.AST] = [guard.test for guard in guards]
    if len(frames) > 1:
        tests = [each.test for each in statements_of(place.scope) if isinstance(each, ast.If)]
        names, rebound = set(_names([*tests, *beside])), set(_globals([place.scope]))
    else:  # In the unit itself, a counter that the test reads is also the loop's own.
        usage = usage_of_statements([*beside, *(ast.Expr(guard.test) for guard in guards)])
        stored = (node for each in beside for node in ast.walk(each) if isinstance(node, ast.Attribute))
        names = {*usage.assigned, *usage.mutated, *usage.advanced, *_names(stored)}
        rebound = set(usage.assigned)
    roots = [frames[-1].live.f_globals, dict(frames[-1].locals)]
    scopes: list[ast.AST] = [place.scope]
    for function in _called(tests, roots[0] | roots[1]):
        if definition := definition_of(function.__code__):
            roots += [function.__globals__, _closure(function)]
            scopes.append(definition)
            names.update(_names([definition]))
            rebound.update(_globals([definition]))
    tables = _tables(roots, names)
    return Triggers(frozenset(names - _arguments(scopes)), tables, frozenset(rebound & names))


def _closure(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != CellType()}


def _arguments(scopes: Sequence[ast.AST]) -> set[str]:
    """Those that are only looked at, such as the batch, are the step's."""
    nodes = [node for scope in scopes if not isinstance(scope, ast.Module) for node in ast.walk(scope)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    statements = [each for each in nodes if isinstance(each, ast.Assign | ast.AugAssign | ast.Expr)]
    tests = [ast.Expr(node.test) for node in nodes if isinstance(node, ast.If)]
    usage = usage_of_statements([*statements, *tests])
    changed = {*usage.mutated, *usage.advanced, *_names(each for each in attributes if each.attr == "append")}
    given = {node.arg for node in nodes if isinstance(node, ast.arg)}
    return given - changed - {node.attr for node in attributes}


def _tables(roots: list[dict[str, Any]], names: set[str]) -> frozenset[int]:
    """Those that can be reached by these names alone."""
    found, pending = {id(root): root for root in roots}, list(roots)
    while pending:
        table = pending.pop()
        for name in names & table.keys():
            # A submodule is not among its parent's attributes.
            for value in table[name].modules() if isinstance(table[name], nn.Module) else [table[name]]:
                if isinstance(inner := attributes_of(value), dict) and id(inner) not in found:
                    found[id(inner)] = inner
                    pending.append(inner)
    return frozenset(found)


def _globals(trees: Iterable[ast.AST]) -> Iterator[str]:
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Global):
            yield from node.names


def _names(trees: Iterable[ast.AST]) -> Iterator[str]:
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Name | ast.Attribute):
            yield node.id if isinstance(node, ast.Name) else node.attr


def _called(tests: list[ast.AST], variables: dict[str, Any]) -> Iterator[FunctionType]:
    """The functions behind `if should_fail():` and `if fault.is_due():`."""
    for node in (node for test in tests for node in ast.walk(test)):
        match node:
            case ast.Call(func=ast.Name(id=name)):
                function = variables.get(name)
                function = function if hasattr(function, "__code__") else type(function).__call__
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method)):
                function = getattr(type(variables.get(name)), method, None)
            case _:
                continue
        if isinstance(function := getattr(function, "__func__", function), FunctionType):
            yield function

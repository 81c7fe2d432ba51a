"""Keeps a fault that the user injects, to try recovery out, from firing again in the retry.

An injected fault is a `raise` of an out-of-memory error, directly inside an `if`, in the user's own code. The
flag or counter in that `if` is left out of the rollback.
"""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torchdebug._introspect.frames import frames_of
from torchdebug._introspect.peek import peek, scope_of
from torchdebug._introspect.source import place_of, statements_of
from torchdebug._util.oom import chain, out_of_memory
from torchdebug.training.recovery.rerun.rollback.kinds import attributes_of
from torchdebug.training.recovery.rerun.rollback.usage import usage_of_statements


@dataclass(frozen=True)
class Triggers:
    """What a rollback leaves alone. The step may well have a `count` of its own, so a name is not enough."""

    names: frozenset[str] = frozenset()
    """Names of variables and attributes."""
    tables: frozenset[int] = frozenset()
    """The ids of the attribute dicts in which those names count."""
    rebound: frozenset[str] = frozenset()
    """The global variables among them."""

    def __or__(self, other: "Triggers") -> "Triggers":
        return Triggers(self.names | other.names, self.tables | other.tables, self.rebound | other.rebound)


def triggers_of(error: BaseException) -> Triggers:
    """Return what decided to raise `error`. It is empty unless the error is an injected fault."""
    frames = frames_of(error.__traceback__)
    is_reraised = any(link is not error and out_of_memory(link) for link in chain(error))
    if not frames or frames[-1].library is not None or is_reraised:
        return Triggers()
    place = place_of(frames[-1])
    scope = scope_of(frames[-1])
    if place.guard is None or place.scope is None:
        return Triggers()
    tests: list[ast.stmt] = [ast.Expr(block.test) for block in place.blocks if isinstance(block, ast.If)]
    tested = _names(node for test in tests for node in ast.walk(test))
    names = _changed_by([*tests, *place.guard.body])
    # Where the `if` sets a flag, a counter beside it is the step's own. So is any counter in the unit itself.
    if not names & tested and len(frames) > 1:
        names |= tested & _changed_by(list(statements_of(place.scope)))
    nodes = [node for each in (*tests, *place.guard.body) for node in ast.walk(each)]
    owners = [
        peek(node.value, scope) for node in nodes if isinstance(node, ast.Attribute) and node.attr in names
    ]
    tables = frozenset({id(frames[-1].live.f_globals), *(id(attributes_of(owner)) for owner in owners)})
    variables = _names(node for node in nodes if isinstance(node, ast.Name))
    own = frames[-1].code.co_varnames
    return Triggers(frozenset(names), tables, frozenset((names & variables).difference(own)))


def _changed_by(statements: Sequence[ast.stmt]) -> set[str]:
    usage = usage_of_statements(statements)
    attributes = [node for each in statements for node in ast.walk(each) if isinstance(node, ast.Attribute)]
    stored = [node for node in attributes if isinstance(node.ctx, ast.Store)]
    grown = [node.value for node in attributes if node.attr == "append"]
    return {*usage.assigned, *usage.mutated, *usage.advanced, *_names([*stored, *grown])}


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    named = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute))
    return {node.id if isinstance(node, ast.Name) else node.attr for node in named}

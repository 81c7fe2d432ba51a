"""Finds the `except` clauses around the place where a frame is running."""

import ast
import builtins
from collections import ChainMap
from collections.abc import Iterator, Sequence
from itertools import pairwise

from torchdebug._introspect.frames import Frame
from torchdebug._introspect.peek import peek, scope_of
from torchdebug._introspect.source import place_of


def nodes_in_scope(frame: Frame) -> Sequence[ast.AST]:
    """Return the syntax nodes that enclose the running instruction, from its function or module inwards."""
    place = place_of(frame)
    return place.nodes[place.nodes.index(place.scope) :] if place.scope else ()


def handlers_around(nodes: Sequence[ast.AST]) -> Iterator[tuple[ast.Try, ast.ExceptHandler]]:
    """Yield the handlers of each `try` whose body contains the last of these nested nodes, inner first."""
    for block, inner in reversed(list(pairwise(nodes))):
        if isinstance(block, ast.Try) and inner in block.body:
            for handler in block.handlers:
                yield block, handler


def catches(handler: ast.ExceptHandler, frame: Frame, error: type[BaseException]) -> bool:
    if handler.type is None:
        return True
    named = peek(handler.type, ChainMap(scope_of(frame), vars(builtins)))  # type: ignore[arg-type]
    kinds = named if isinstance(named, tuple) else (named,)
    return any(isinstance(kind, type) and issubclass(error, kind) for kind in kinds)

"""An out-of-memory error that the user's own code raises is a drill, a way to try recovery out.

Whatever makes it fire only once, such as a flag or a counter, must survive the rollback, or it would fire again.
"""

import ast
from collections.abc import Iterable, Iterator

from torchdebug.errors.frames import Frame, frames_of
from torchdebug.errors.source import definition_of, place_of, statements_of
from torchdebug.training.rollback.usage import usage_of_statements


def triggers_of(error: BaseException) -> frozenset[str]:
    """The names and attributes that decided to raise `error`. Empty if torch raised it."""
    frames = frames_of(error.__traceback__)
    if not frames or frames[-1].library is not None:
        return frozenset()
    place = place_of(frames[-1])
    if not isinstance(place.statement, ast.Raise) or place.scope is None:
        return frozenset()
    guards = [block for block in place.blocks if isinstance(block, ast.If)]
    beside = [each for guard in guards[-1:] for each in guard.body if not isinstance(each, ast.Raise)]
    tests: list[ast.AST] = [guard.test for guard in guards]
    if len(frames) > 1:
        tests = [each.test for each in statements_of(place.scope) if isinstance(each, ast.If)]
        names = set(_names([*tests, *beside]))
    else:  # In the unit itself, a counter that the test reads is also the loop's own.
        usage = usage_of_statements([*beside, *(ast.Expr(guard.test) for guard in guards)])
        stored = (node for each in beside for node in ast.walk(each) if isinstance(node, ast.Attribute))
        names = {*usage.assigned, *usage.mutated, *usage.advanced, *_names(stored)}
    return frozenset(names.union(_names(_called(tests, frames[-1]))))


def _names(trees: Iterable[ast.AST]) -> Iterator[str]:
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Name | ast.Attribute):
            yield node.id if isinstance(node, ast.Name) else node.attr


def _called(tests: list[ast.AST], frame: Frame) -> Iterator[ast.AST]:
    """The definitions behind `if should_fail():` and `if fault.is_due():`."""
    variables = {**frame.live.f_globals, **frame.locals}
    for node in (node for test in tests for node in ast.walk(test)):
        match node:
            case ast.Call(func=ast.Name(id=name)):
                function = variables.get(name)
                function = function if hasattr(function, "__code__") else type(function).__call__
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method)):
                function = getattr(type(variables.get(name)), method, None)
            case _:
                continue
        if (code := getattr(function, "__code__", None)) and (definition := definition_of(code)):
            yield definition

"""Rewrites the loops of a cell, so that the run sees each iteration and can run it again.

A loop's body becomes the following, which keeps its lines, its globals, and `break`, `continue` and `else`:

    for _torchdebug.attempt in _torchdebug.attempts(0):
        with _torchdebug.attempt:
            <the body>
    else:
        continue
    break
"""

import ast
import copy
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

from torchdebug._introspect.source import called_name
from torchdebug.training.recovery.rerun.unit import RetryUnit
from torchdebug.training.recovery.rerun.usage import usage_of_statements
from torchdebug.training.watch.loops import Loop, Role

HANDLE = "_torchdebug"

_Loop = ast.For | ast.While
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_WRAPPER = """\
for {0}.attempt in {0}.attempts({1}):
    with {0}.attempt: pass
else: continue
break"""
_RUNNING_MAGICS = ("time", "prun")


class CellUnits:
    """The rewritten `statements` of a cell, and a retry unit for each loop body. Unit 0 is the whole cell.

    The outermost `skipped` levels of loops are not made units, unless they are the training step.
    """

    def __init__(
        self, statements: list[ast.stmt], namespace: MutableMapping[str, Any], skipped: int = 0
    ) -> None:
        self.units: list[RetryUnit] = []
        self.bodies: list[list[ast.stmt]] = []
        """The statements of each unit, as the user wrote them."""
        self._namespace = namespace
        self._step_loops = {
            loop for loop in _loops(statements) if _backwards(loop.body) and not _has_inner_step(loop)
        }
        self._add(statements, None).loop.is_whole_cell = True
        for loop in list(_loops(statements, nested=False)):
            self._rewrite(loop, skipped)
        self.statements = [_Stoppable().visit(each) for each in statements]
        for node in list(_walk(self.statements)):
            if isinstance(node, ast.Try) and any(map(_catches_everything, node.handlers)):
                passing: Any = ast.parse(f"try: pass\nexcept {HANDLE}.signals: raise").body[0]
                node.handlers.insert(0, _placed(passing.handlers[0], node))

    def _add(self, body: list[ast.stmt], loop: _Loop | None) -> RetryUnit:
        batch: tuple[str, ...] = ()
        if isinstance(loop, ast.For):
            batch = tuple(node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name))
        usage = usage_of_statements([*_in_magics(body), *body], inputs=batch)
        backwards = _backwards(body)
        unit = RetryUnit(
            Loop(self._role(body, loop), most_backwards=len(backwards)), self._namespace, usage, batch
        )
        if backwards:
            last_line = max(call.end_lineno or 0 for call in backwards)
            later = (
                node.id for node in _walk(body) if isinstance(node, ast.Name) and node.lineno > last_line
            )
            unit.after_backward = usage.assigned.intersection(later)
        self.units.append(unit)
        self.bodies.append(copy.deepcopy(body))
        return unit

    def _role(self, body: list[ast.stmt], loop: _Loop | None) -> Role:
        if loop in self._step_loops:
            return Role.STEP
        if self._step_loops.intersection(_loops(body, nested=False)):
            return Role.EPOCH
        return Role.OUTER if self._step_loops.intersection(_loops(body)) else Role.UNKNOWN

    def _rewrite(self, loop: _Loop, skipped: int = 0) -> None:
        if skipped and loop not in self._step_loops:
            for inner in list(_loops(loop.body, nested=False)):
                self._rewrite(inner, skipped - 1)
            return
        if not any(isinstance(node, ast.Call) for node in _walk(loop.body)):
            return
        number = len(self.units)
        unit = self._add(loop.body, loop)
        if unit.loop.role is not Role.STEP:
            for inner in list(_loops(loop.body, nested=False)):
                self._rewrite(inner)
        wrapper: Any = [_placed(each, loop) for each in ast.parse(_WRAPPER.format(HANDLE, number)).body]
        wrapper[0].body[0].body = loop.body
        loop.body = wrapper


def calls_backward_but_no_step(statements: Sequence[ast.stmt]) -> bool:
    """Return whether each backward seems to be a whole step, whatever optimizers other cells have made."""
    names = ((called_name(node) or "").lower() for node in _walk(statements))
    return bool(_backwards(statements)) and not any("step" in name or "optim" in name for name in names)


def may_build_model(statements: Sequence[ast.stmt]) -> bool:
    """Whether a name that the cell assigns outside its loops is then called, trained or passed on."""
    in_loops = {node for loop in _loops(statements) for node in ast.walk(loop)}
    outside = (node for node in _walk(statements) if node not in in_loops)
    built = {node.id for node in outside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    used: list[ast.expr] = []
    for call in _walk(statements):
        if isinstance(call, ast.Call):
            used += [call.func, *call.args, *(keyword.value for keyword in call.keywords)]
            if isinstance(call.func, ast.Attribute) and call.func.attr in ("fit", "train"):
                used.append(call.func.value)
    return any(isinstance(node, ast.Name) and node.id in built for node in used)


class _Stoppable(ast.NodeTransformer):
    """`--max-steps` leaves the loops as `break` would, and the rest of the cell runs."""

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, _Loop):
            return node if isinstance(node, _DEFINITIONS) else self.generic_visit(node)
        wrapper = _placed(ast.parse(f"with {HANDLE}.stoppable: pass").body[0], node)
        wrapper.body = [node]
        return wrapper


def _catches_everything(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or "BaseException" in ast.unparse(handler.type)


def _in_magics(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """The code of `%time` lines, which IPython has turned into strings."""
    for node in _walk(statements):
        match node:
            case ast.Call(
                func=ast.Attribute(attr="run_line_magic"),
                args=[ast.Constant(value=magic), ast.Constant(value=str(code))],
            ) if magic in _RUNNING_MAGICS:
                with suppress(SyntaxError):
                    yield from ast.parse(f"def _(): {code}").body


def _placed(tree: Any, where: ast.stmt | ast.expr) -> Any:
    """Give the nodes of `tree` the position of `where`, so that tracebacks show the user's line."""
    for node in ast.walk(tree):
        # All trees share one `ast.Load`. With a line on it, IPython would lose the source of other errors.
        if isinstance(node, ast.stmt | ast.expr | ast.excepthandler | ast.keyword):
            node.lineno = node.end_lineno = where.lineno
            node.col_offset = node.end_col_offset = where.col_offset
    return tree


def _walk(trees: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Like `ast.walk`, but skip functions and classes: they outlive the run, and must stay as they are."""
    pending = list(trees)
    while pending:
        node = pending.pop()
        if not isinstance(node, _DEFINITIONS):
            yield node
            pending += ast.iter_child_nodes(node)


def _loops(trees: Sequence[ast.AST], *, nested: bool = True) -> Iterator[_Loop]:
    for tree in trees:
        if isinstance(tree, _Loop):
            yield tree
            yield from _loops([*tree.body, *tree.orelse] if nested else tree.orelse, nested=nested)
        elif not isinstance(tree, (*_DEFINITIONS, ast.expr)):
            yield from _loops(list(ast.iter_child_nodes(tree)), nested=nested)


def _has_inner_step(loop: _Loop) -> bool:
    return any(_backwards(inner.body) for inner in _loops(loop.body))


def _backwards(statements: Sequence[ast.stmt]) -> list[ast.Call]:
    return [
        node for node in _walk(statements) if isinstance(node, ast.Call) and called_name(node) == "backward"
    ]

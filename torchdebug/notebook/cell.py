"""Running a cell's body inside a run, as IPython would run it without the magic."""

import ast
import copy
import inspect
import io
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from itertools import takewhile
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell
from torch import nn

from torchdebug._introspect.reachable import reached
from torchdebug.notebook.cell_units import HANDLE, CellUnits, calls_backward_but_no_step, may_build_model
from torchdebug.training.distributed.ranks import PeerOutOfMemory
from torchdebug.training.recovery.rerun.rollback.gradients import InexactRetry
from torchdebug.training.recovery.rerun.rollback.savepoint import Savepoint
from torchdebug.training.recovery.rerun.unit import RestartAttempt
from torchdebug.training.run import Run
from torchdebug.training.state.steps import Stop

SIGNALS = Stop, RestartAttempt, InexactRetry, PeerOutOfMemory
"""Ours, which a bare `except` must not keep."""

_MOST_NESTED_BLOCKS = 20


class Cell:
    def __init__(
        self,
        shell: InteractiveShell,
        statements: list[ast.stmt],
        filename: str,
        *,
        is_quiet: bool,
        may_await: bool = False,
    ) -> None:
        self.shell = shell
        self.filename = filename
        self._has_no_optimizer = calls_backward_but_no_step(statements)
        self._may_build_model = may_build_model(statements)
        self._is_quiet = is_quiet
        self._may_await = may_await
        # Each unit adds two blocks, and Python limits their nesting, so outer loops may have to go without.
        for skipped in range(_MOST_NESTED_BLOCKS + 1):
            self.found = CellUnits(copy.deepcopy(statements), shell.user_ns, skipped)
            try:
                self._compile_parts(self.found.statements)
                break
            except SyntaxError as error:
                if "statically nested" not in error.msg or skipped == _MOST_NESTED_BLOCKS:
                    raise

    def _compile_parts(self, statements: list[ast.stmt]) -> None:
        last = statements[-1] if statements else None
        value = [self._compile(ast.Expression(last.value), "eval")] if isinstance(last, ast.Expr) else []
        self._parts = self._compile(ast.Module(statements[:-1] if value else statements, []), "exec"), *value

    @classmethod
    def parse(cls, shell: InteractiveShell, line: str, body: str, *, may_await: bool = False) -> "Cell":
        body = body.replace("\r\n", "\n")
        transformed = shell.transform_cell(body)
        result = shell.displayhook.exec_result
        source = "\n" * _lines_above(body, getattr(result, "info", None)) + transformed
        number = getattr(result, "execution_count", None) or shell.execution_count
        # A kernel names code by its raw text, which must differ from the outer cell's.
        filename = shell.compile.cache(source, number, raw_code=f"%%train_step {line}\n{body}\n")
        tree = shell.transform_ast(shell.compile.ast_parse(source, filename))
        return cls(
            shell, tree.body, filename, is_quiet=_ends_with_semicolon(transformed), may_await=may_await
        )

    def unit(self, number: int) -> "Cell":
        """Only one unit's code, to run once."""
        once: Any = ast.parse("for _ in (None,): pass").body[0]  # For its `break` and `continue`.
        body = copy.deepcopy(self.found.bodies[number])
        if number == 0:
            return Cell(self.shell, body, self.filename, is_quiet=self._is_quiet)
        once.target, once.body = ast.parse(f"{HANDLE}.attempt = 0").body[0].targets[0], body  # type: ignore[attr-defined]
        return Cell(self.shell, [once], self.filename, is_quiet=True)

    def prepare(self, run: Run) -> None:
        """Tell the run what can be known before any of the cell runs."""
        namespace = self.shell.user_ns
        usage = self.found.units[0].usage
        models = _named_models(usage.read, namespace)
        run.state.models.register(models)
        run.state.models.find_names = partial(_named_models, usage.read | usage.assigned, namespace)
        if models and not self._may_build_model:
            run.state.models.check_globs()
        if self._has_no_optimizer:
            run.state.models.expects_updates = False

    def execute(self, run: Run, savepoint: Savepoint | None = None) -> object:
        """`savepoint` is for the first unit, where it has one already."""
        shell = self.shell
        value = None
        with self._running(run, savepoint) as attempts:
            for attempt in attempts:
                with attempt:
                    value = None  # The last repeat's would hold memory.
                    for code in self._parts:
                        value = eval(code, shell.user_global_ns, shell.user_ns)
        return None if self._is_quiet else value

    async def execute_async(self, run: Run) -> object:
        """Like `execute`, for a cell that awaits. A coroutine would change other cells' StopIteration."""
        shell = self.shell
        value = None
        with self._running(run, None) as attempts:
            for attempt in attempts:
                with attempt:
                    for code in self._parts:
                        value = eval(code, shell.user_global_ns, shell.user_ns)
                        value = await value if code.co_flags & inspect.CO_COROUTINE else value
        return None if self._is_quiet else value

    @contextmanager
    def _running(
        self, run: Run, savepoint: Savepoint | None
    ) -> Iterator[Iterator[AbstractContextManager[None]]]:
        """Start the run, and give the attempts at the whole cell, over all its repeats."""
        handle = self.shell.user_ns[HANDLE] = _Handle(run, self.found, savepoint)
        repeats = takewhile(lambda _: not run.state.steps.is_stopped, range(run.state.options.repeat))
        attempts = (attempt for _ in repeats for attempt in handle.attempts(0))
        try:
            with run, closing(attempts):  # Or a failed cell's frame would keep its savepoint.
                yield attempts
        finally:
            self.shell.user_ns.pop(HANDLE, None)

    def _compile(self, tree: Any, mode: str) -> CodeType:
        try:
            with self.shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT * self._may_await):
                code: CodeType = self.shell.compile(tree, self.filename, mode)
        except SyntaxError as error:
            if "await" in error.msg or "async" in error.msg:
                raise UsageError(
                    "%%train_step can await only where it is the cell's one magic, with %autoawait on"
                ) from None
            raise
        return code


class _Handle:
    """What the rewritten cell calls."""

    signals = SIGNALS

    def __init__(self, run: Run, found: CellUnits, savepoint: Savepoint | None) -> None:
        self._runner = run.retries
        self._units = found.units
        self._savepoint = savepoint
        self.stoppable = suppress(Stop)

    def attempts(self, number: int) -> Iterator[AbstractContextManager[None]]:
        savepoint = None
        if self._savepoint is not None and number == min(1, len(self._units) - 1):
            savepoint = self._savepoint
            self._savepoint = None
        return self._runner.attempts(self._units[number], savepoint)

    def next(self, iterator: Any, *default: object) -> Any:
        savepoint = self._runner.stack[-1].savepoint if self._runner.stack else None
        return next(iterator, *default) if savepoint is None else savepoint.next(iterator, *default)


def _named_models(names: Iterable[str], namespace: Mapping[str, Any]) -> dict[str, nn.Module]:
    """Return the models that these names lead to. A variable that holds one comes first, as the best name."""
    models = reached({name: namespace[name] for name in sorted(names) if name in namespace}, nn.Module)
    identities = set(map(id, models.values()))
    variables = {
        name: value for name, value in namespace.items() if id(value) in identities and name[0] != "_"
    }
    return variables | models


def _ends_with_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    code = [token.string for token in tokens if token.string.strip() and token.type != tokenize.COMMENT]
    return code[-1:] == [";"]


def _lines_above(body: str, info: ExecutionInfo | None) -> int:
    """Those above the body's first statement, which transforming strips: blank ones, and the magics' own."""
    code = body.strip()
    whole = ((info and info.raw_cell) or "").replace("\r\n", "\n").rstrip()
    if code and whole.endswith(code):
        return whole[: -len(code)].count("\n")
    return 1 + body[: len(body) - len(body.lstrip())].count("\n")

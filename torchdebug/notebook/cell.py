"""Running a cell's body inside a run, as IPython would run it without the magic."""

import ast
import copy
import inspect
import io
import tokenize
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell
from torch import nn

from torchdebug._introspect.reachable import reached
from torchdebug.notebook.cell_units import HANDLE, CellUnits, calls_backward_but_no_step, may_build_model
from torchdebug.training.recovery.rerun.failed_step import FailedStep
from torchdebug.training.recovery.rerun.runner import SIGNALS
from torchdebug.training.recovery.rerun.unit import RetryUnit
from torchdebug.training.run import Run
from torchdebug.training.state.steps import Stop

_MOST_NESTED_BLOCKS = 20


class Cell:
    """The compiled body of a `%%train_step` cell. With `is_quiet`, its last expression gives no value."""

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
        self.failed_step: FailedStep | None = None
        """Set after an error, for `%replay`."""
        self._has_no_optimizer = calls_backward_but_no_step(statements)
        self._may_build_model = may_build_model(statements)
        self._is_quiet = is_quiet
        self._may_await = may_await
        # Each unit adds two blocks, and Python limits their nesting, so outer loops may have to go without.
        for skipped in range(_MOST_NESTED_BLOCKS + 1):
            self._rewritten = CellUnits(copy.deepcopy(statements), shell.user_ns, skipped)
            try:
                self._compile_parts(self._rewritten.statements)
                break
            except SyntaxError as error:
                if "statically nested" not in error.msg or skipped == _MOST_NESTED_BLOCKS:
                    raise

    def _compile_parts(self, statements: list[ast.stmt]) -> None:
        """A last expression is compiled by itself, to give the cell's value."""
        last = statements[-1] if statements else None
        if isinstance(last, ast.Expr):
            body = self._compile(ast.Module(statements[:-1], []), "exec")
            self._parts = [body, self._compile(ast.Expression(last.value), "eval")]
        else:
            self._parts = [self._compile(ast.Module(statements, []), "exec")]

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

    def only(self, unit: RetryUnit) -> "Cell":
        """Return a cell that runs the code of this unit once."""
        body = copy.deepcopy(self._rewritten.bodies[self._rewritten.units.index(unit)])
        if unit.loop.is_whole_cell:
            return Cell(self.shell, body, self.filename, is_quiet=self._is_quiet)
        # The body may hold `break` or `continue`, so it needs a loop. This one binds no variable.
        once: Any = ast.parse(f"for {HANDLE}.attempt in (None,): pass").body[0]
        once.body = body
        return Cell(self.shell, [once], self.filename, is_quiet=True)

    @property
    def variables(self) -> frozenset[str]:
        """The names of the variables that the cell reads or assigns."""
        usage = self._rewritten.units[0].usage
        return usage.read | usage.assigned

    def prepare(self, run: Run) -> None:
        """Tell the run what can be known before any of the cell runs."""
        namespace = self.shell.user_ns
        usage = self._rewritten.units[0].usage
        models = _named_models(usage.read, namespace)
        run.state.models.register(models)
        run.state.models.find_names = partial(_named_models, usage.read | usage.assigned, namespace)
        if models and not self._may_build_model:
            run.state.models.check_globs()
        if self._has_no_optimizer:
            run.state.models.expects_updates = False

    def execute(self, run: Run) -> object:
        """Run the cell inside `run`, and return the value of its last expression."""
        shell = self.shell
        value = None
        with self._running(run) as attempts:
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
        with self._running(run) as attempts:
            for attempt in attempts:
                with attempt:
                    for code in self._parts:
                        value = eval(code, shell.user_global_ns, shell.user_ns)
                        if code.co_flags & inspect.CO_COROUTINE:
                            value = await value
        return None if self._is_quiet else value

    @contextmanager
    def _running(self, run: Run) -> Iterator[Iterator[AbstractContextManager[None]]]:
        """Start the run, and give the attempts at the whole cell, over all its repeats."""
        self.shell.user_ns[HANDLE] = _Handle(run, self._rewritten.units)
        attempts = _repeated_attempts(run, self._rewritten.units[0])
        try:
            with run, closing(attempts):  # Or a failed cell's frame would keep the attempt alive.
                yield attempts
        finally:
            self.shell.user_ns.pop(HANDLE, None)

    def _compile(self, tree: Any, mode: str) -> CodeType:
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if self._may_await else 0
        try:
            with self.shell.compile.extra_flags(flags):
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

    def __init__(self, run: Run, units: list[RetryUnit]) -> None:
        self._runner = run.retries
        self._units = units
        self.stoppable = suppress(Stop)

    def attempts(self, number: int) -> Iterator[AbstractContextManager[None]]:
        return self._runner.attempts(self._units[number])


def _repeated_attempts(run: Run, unit: RetryUnit) -> Generator[AbstractContextManager[None], None, None]:
    for _ in range(run.state.options.repeat):
        if run.state.steps.is_stopped:
            return
        yield from run.retries.attempts(unit)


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
    """Return the number of lines above the body's first statement: blank ones, and the magics' own."""
    code = body.strip()
    raw_cell = info.raw_cell if info else None
    whole = (raw_cell or "").replace("\r\n", "\n").rstrip()
    if code and whole.endswith(code):
        return whole[: -len(code)].count("\n")
    return 1 + body[: len(body) - len(body.lstrip())].count("\n")

"""What `%%train_step` does once its line has been read."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from traceback import walk_stack
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from torch import nn
from torch.optim import Optimizer

from torchdebug._util.exceptions import OptionError
from torchdebug._util.patching import wrapped
from torchdebug.notebook.cell import SIGNALS, Cell
from torchdebug.notebook.live import LiveListener, without_last_failure
from torchdebug.notebook.pausable import PausableCell
from torchdebug.notebook.pause_magic import stop_paused_run
from torchdebug.notebook.release import release_last_error
from torchdebug.notebook.replay import offer_replay
from torchdebug.reports.run_summary import summary
from torchdebug.reports.text import to_text
from torchdebug.shell.break_prompt import BreakPrompt
from torchdebug.shell.debug_shell import debug_shell
from torchdebug.training.options import Options
from torchdebug.training.output.listener import TextListener
from torchdebug.training.pausing.pauser import Host
from torchdebug.training.run import Run
from torchdebug.training.state.steps import Stop

_RUNNING_CELLS = InteractiveShell.run_cell_magic.__code__, InteractiveShell.run_code.__code__
_NOTHING_TRAINED = "%%train_step: the cell trained nothing: it completed no backward or optimizer step."
_SCRIPT_RUNNERS = InteractiveShell.safe_execfile.__code__, InteractiveShell.safe_run_module.__code__


def train(
    shell: InteractiveShell, line: str, body: str, parsed: dict[str, Any], *, pauses_on_interrupt: bool
) -> object:
    __tracebackhide__ = True
    training = _Training(shell, line, body, parsed, may_await=False)
    if not (pauses_on_interrupt or parsed["breaks"]) or not _can_set_cell_aside():
        training.prepare(BreakPrompt() if parsed["breaks"] else None)
        with training.running():
            return training.execute()
    host = PausableCell(shell, training.cell.variables)
    training.prepare(host)
    return host.start(
        training.run, training.execute, training.running, pauses_on_interrupt=pauses_on_interrupt
    )


async def train_async(shell: InteractiveShell, line: str, body: str, parsed: dict[str, Any]) -> object:
    # What a step awaited, such as a batch from a queue, cannot be taken back.
    training = _Training(shell, line, body, parsed | {"retries": 0}, may_await=True)
    training.prepare(BreakPrompt() if parsed["breaks"] else None)
    with training.running():
        value = await training.cell.execute_async(training.run)
    training.say_if_nothing_trained()
    return value


class _Training:
    """One execution of a `%%train_step` cell. Creating it checks the options and the cell's syntax."""

    def __init__(
        self, shell: InteractiveShell, line: str, body: str, parsed: dict[str, Any], *, may_await: bool
    ) -> None:
        self._shell = shell
        self._output = parsed["output"]
        self._opens_shell = parsed["shell"]
        held = shell.user_ns.get(self._output)
        if isinstance(held, nn.Module | Optimizer):
            raise OptionError(
                f"-o {self._output} would replace your {type(held).__name__} with the report; try -o report"
            )
        options = {name: value for name, value in parsed.items() if name not in ("output", "shell")}
        options["modules"] = tuple(options["modules"])
        options["breaks"] = tuple(options["breaks"])
        self._options = Options(**options)
        self.cell = Cell.parse(shell, line, body, may_await=may_await)

    def prepare(self, host: Host | None) -> None:
        """Create the run. Only once nothing can refuse it does it end a run that is paused."""
        shell = self._shell
        listener = LiveListener(shell) if hasattr(shell, "kernel") else _Printed()
        self.run = Run(self._options, shell.user_ns, listener, partial(release_last_error, shell), host)
        self.cell.prepare(self.run)
        if self._opens_shell:
            self.run.before_first_step(lambda: debug_shell(shell.user_ns, shell.user_global_ns))
        stop_paused_run(shell)

    def execute(self) -> object:
        __tracebackhide__ = True
        try:
            value = self.cell.execute(self.run)
        except BaseException as error:
            offer_replay(self.cell, self.run, error)
            raise
        self.say_if_nothing_trained()
        return value

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surround the time in which the cell's code runs, and afterwards store the report."""
        try:
            with watching_scripts(self._shell, self.run):
                yield
        finally:
            if self._output:
                report = self.run.report()
                if report.ending != "running":  # Or else the run never started.
                    self._shell.user_ns[self._output] = report

    def say_if_nothing_trained(self) -> None:
        if not self.run.state.steps.count:
            print(_NOTHING_TRAINED)


def _can_set_cell_aside() -> bool:
    """Not under another magic, such as `%%time`, which would end at the pause. Nor inside another cell."""
    codes = [frame.f_code for frame, _ in walk_stack(sys._getframe())]
    outer = [code for code in codes if code in _RUNNING_CELLS]
    return threading.current_thread() is threading.main_thread() and len(outer) == len(set(outer))


class _Printed(TextListener):
    def __init__(self) -> None:
        super().__init__(print, print)

    def ended(self) -> None:
        super().ended()
        if self.run.progress().steps:  # The decisions and findings have been printed as they were made.
            report = replace(without_last_failure(self.run.report()), decisions=())
            print(to_text(summary(report, lists_findings=False)))


def watching_scripts(shell: InteractiveShell, run: Run) -> AbstractContextManager[None]:
    """Tell the run how a script ended. Errors are not raised again, as its variables would then be lost."""

    def showtraceback(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        error = sys.exception()
        if error is not None and _is_from_script(error):
            if isinstance(error, Stop):
                return
            if isinstance(error, SIGNALS):
                raise error
            run.error_caught(error)
        original(*args, **kwargs)

    return wrapped(shell, "showtraceback", showtraceback)


def _is_from_script(error: BaseException) -> bool:
    return error.__traceback__ is not None and error.__traceback__.tb_frame.f_code in _SCRIPT_RUNNERS

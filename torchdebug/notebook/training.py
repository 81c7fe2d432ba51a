"""What `%%train_step` does once its line has been read."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from torch import nn
from torch.optim import Optimizer

from torchdebug._util.exceptions import OptionError
from torchdebug._util.patching import wrapped
from torchdebug.notebook.cell import SIGNALS, Cell
from torchdebug.notebook.live import LiveListener, without_last_failure
from torchdebug.notebook.release import release_last_error
from torchdebug.notebook.replay import offer_replay
from torchdebug.training.options import Options
from torchdebug.training.output.listener import TextListener
from torchdebug.training.run import Run
from torchdebug.training.state.steps import Stop

_NOTHING_TRAINED = "%%train_step: the cell trained nothing: it completed no backward or optimizer step."
_SCRIPT_RUNNERS = InteractiveShell.safe_execfile.__code__, InteractiveShell.safe_run_module.__code__


def train(shell: InteractiveShell, line: str, body: str, parsed: dict[str, Any]) -> object:
    with _prepared(shell, line, body, parsed, may_await=False) as (cell, run):
        try:
            return cell.execute(run)
        except BaseException as error:
            offer_replay(cell, run, error)
            raise


async def train_async(shell: InteractiveShell, line: str, body: str, parsed: dict[str, Any]) -> object:
    # What a step awaited, such as a batch from a queue, cannot be taken back.
    with _prepared(shell, line, body, parsed | {"retries": 0}, may_await=True) as (cell, run):
        return await cell.execute_async(run)


@contextmanager
def _prepared(
    shell: InteractiveShell, line: str, body: str, parsed: dict[str, Any], *, may_await: bool
) -> Iterator[tuple[Cell, Run]]:
    """Set up the cell and its run, and afterwards store the report."""
    output = parsed.pop("output")
    opens_shell = parsed.pop("shell")
    held = shell.user_ns.get(output)
    if isinstance(held, nn.Module | Optimizer):
        raise OptionError(
            f"-o {output} would replace your {type(held).__name__} with the report; try -o report"
        )
    parsed["modules"] = tuple(parsed["modules"])
    options = Options(**parsed)
    cell = Cell.parse(shell, line, body, may_await=may_await)
    listener = LiveListener(shell) if hasattr(shell, "kernel") else _Printed()
    run = Run(options, shell.user_ns, listener, lambda: release_last_error(shell))
    cell.prepare(run)
    if opens_shell:
        from torchdebug.shell.debug_shell import debug_shell

        run.before_first_step(lambda: debug_shell(shell.user_ns, shell.user_global_ns))
    try:
        with watching_scripts(shell, run):
            yield cell, run
    finally:
        if output:
            report = run.report()
            if report.ending != "running":  # Or else the run never started.
                shell.user_ns[output] = report
    if not run.state.steps.count:
        print(_NOTHING_TRAINED)


class _Printed(TextListener):
    def __init__(self) -> None:
        super().__init__(print, print)

    def ended(self) -> None:
        super().ended()
        if self.run.progress().steps:  # The decisions and findings have been printed as they were made.
            print(replace(without_last_failure(self.run.report()), decisions=(), findings=()))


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

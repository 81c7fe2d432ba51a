"""`%resume`, and which cell is paused. Needs no torch."""

import argparse
from contextlib import ExitStack
from traceback import walk_tb
from types import FrameType
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

from torchdebug._util.exceptions import OptionError
from torchdebug.notebook.magics import LineParser, register, whole_number
from torchdebug.shell.last_error import clear_record

if TYPE_CHECKING:
    from torchdebug.notebook.pausable import PausableCell

paused_cells: "dict[InteractiveShell, PausableCell]" = {}


class RunPaused(BaseException):
    """Ends the cell whose run has paused. As it is an error to the notebook, Run All stops there."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def stop_paused_run(shell: InteractiveShell) -> None:
    if shell in paused_cells:
        paused_cells[shell].stop()


def paused_frames(shell: InteractiveShell) -> list[FrameType]:
    """Return the frames of the paused run, outermost first. With no paused run there are none."""
    pause = paused_cells[shell].frames if shell in paused_cells else None
    return [] if pause is None else [frame for frame, _ in walk_tb(pause.__traceback__)]


def install(shell: InteractiveShell, undo: ExitStack) -> None:
    parser = LineParser("%resume", "Go on with the paused run.")
    parser.add_argument(
        "steps", metavar="STEPS", nargs="?", type=_steps, help="pause again after this many steps"
    )

    def resume(line: str) -> object:
        __tracebackhide__ = True
        options = parser.parse_line(line)
        if options.help:
            return print(parser.format_help())
        if shell not in paused_cells:
            parser.error("no run is paused; the stop button or --break pauses a %%train_step cell")
        try:
            return paused_cells[shell].resume(options.steps)
        except OptionError as error:
            raise UsageError(f"%%train_step: {error}") from None

    resume.__doc__ = parser.format_help()
    register(shell, "line", "resume", resume, undo)
    shell.events.register("post_run_cell", _forget_pause_as_error)
    undo.callback(shell.events.unregister, "post_run_cell", _forget_pause_as_error)
    if hasattr(shell, "kernel"):
        _display_with_buttons(shell, undo)
    undo.callback(stop_paused_run, shell)


def _steps(text: str) -> int:
    steps = whole_number(text)
    if steps < 1:
        raise argparse.ArgumentTypeError(f"give a number from 1 up, not {steps}")
    return steps


def _forget_pause_as_error(result: ExecutionResult | None) -> None:
    """`%debug` and `%tb` have nothing to show of it."""
    if result is not None and isinstance(result.error_in_exec, RunPaused):
        result.error_in_exec.__traceback__ = None
        clear_record()


def _display_with_buttons(shell: InteractiveShell, undo: ExitStack) -> None:
    def show(paused: Any) -> None:
        from torchdebug.notebook.pause_buttons import display_paused

        display_paused(shell, paused)

    formatter: Any = getattr(shell.display_formatter, "ipython_display_formatter", None)
    formatter.for_type_by_name("torchdebug.training.pausing.paused", "Paused", show)
    undo.callback(formatter.pop, "torchdebug.training.pausing.paused.Paused", None)

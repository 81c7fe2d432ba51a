"""Showing the error report in place of IPython's traceback.

The formatter's `structured_traceback` is wrapped because that alone keeps `%debug`, `%pdb`, `%tb` and other
extensions' handlers working, and puts the report inside the cell's error output.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from traceback import walk_tb
from types import TracebackType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from torchdebug._introspect.frames import Frame, frames_of, library_of, shown_chain, traceback_of
from torchdebug._util.patching import wrapped
from torchdebug.errors.host import Host, hosted_by
from torchdebug.errors.uncaught import apology, report_if_relevant
from torchdebug.memory.failures import is_interrupted_training
from torchdebug.notebook.settings import TorchDebug
from torchdebug.reports.error import ErrorReport, coloured, explanation_lines, plain, traceback_lines

_RULE = "-" * 75
_INTERRUPTED = "Training was interrupted. %debug_shell shows its frames and their tensors."

# IPython's own formatter, for the error at hand. It takes a traceback, and how many frames to skip.
_Stock = Callable[[TracebackType | None, int | None], list[str]]


def install(shell: InteractiveShell, settings: TorchDebug, undo: ExitStack) -> None:
    formatter: Any = shell.InteractiveTB

    def structured_traceback(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) < 3 or not isinstance(args[1], BaseException):
            return original(*args, **kwargs)
        kind, error, traceback, *_ = args

        def stock(shown: TracebackType | None, offset: int | None) -> Any:
            options = {name: value for name, value in kwargs.items() if name != "tb_offset"}
            return original(kind, error, shown, offset, *args[4:], **options)

        try:
            lines = _format(shell, settings, error, stock)
        except Exception as ours:  # The user must still see their own error.
            return [*original(*args, **kwargs), apology(ours)]
        if lines is None:
            return original(*args, **kwargs)
        formatter.tb = traceback  # Where %debug looks.
        return lines

    def showtraceback(original: Any, /, *args: Any, **kwargs: Any) -> None:
        """Lightning turns an interrupt into SystemExit, of which IPython would show only the name."""
        error = sys.exception()
        if settings.explain_errors and isinstance(error, SystemExit) and _is_interrupt(error):
            kwargs.pop("exception_only", None)
        original(*args, **kwargs)

    undo.enter_context(wrapped(formatter, "structured_traceback", structured_traceback))
    undo.enter_context(wrapped(shell, "showtraceback", showtraceback))
    undo.enter_context(wrapped(shell.SyntaxTB, "structured_traceback", _syntax_error))
    # With this, error reports name cells, and word their hints as magics.
    host = Host(
        _cell_namer(shell.compile, undo),
        unfold="to unfold: %config TorchDebug.fold_frames=False, then %tb",
        trace="%%train_step --trace",
        not_retried=_not_retried,
        expandable_segments="%memory --allocator expandable_segments:True",
    )
    undo.enter_context(hosted_by(host))


def _syntax_error(original: Any, kind: object, error: Any, frames: Any, *args: Any, **kwargs: Any) -> Any:
    """Hide our frames from the syntax error of a cell that one of our magics compiled."""
    stack = frames_of(getattr(error, "__traceback__", None))
    is_ours = stack and stack[-1].library in ("IPython", "codeop", "ast") and _passes_through_us(error)
    return original(kind, error, [] if is_ours else frames, *args, **kwargs)


def _format(
    shell: InteractiveShell, settings: TorchDebug, error: BaseException, stock: _Stock
) -> list[str] | None:
    """Return the lines to show for `error`, or None where IPython's own traceback will do."""
    report = _report(error) if settings.explain_errors else None
    if report is None:
        return _with_frames(error, frames_of, stock) if _passes_through_us(error) else None

    from torchdebug.errors.excerpts import worth_showing

    formatter: Any = shell.InteractiveTB
    paint = plain if str(shell.colors).lower() == "nocolor" else coloured
    if not settings.fold_frames:
        lines = _with_frames(error, frames_of, stock)
    elif formatter.mode != "Context":
        lines = _with_frames(error, lambda traceback: worth_showing(frames_of(traceback)), stock)
    else:
        lines = [paint("error", _RULE), *traceback_lines(report, paint)]
    explanation = "\n".join(explanation_lines(report, paint))
    return [*lines, explanation] if explanation else lines


def _report(error: BaseException) -> ErrorReport | None:
    if not _is_interrupt(error):
        return report_if_relevant(error)
    from torchdebug.errors.explain import explain

    # Which module happened to be running is of no interest.
    return replace(explain(error), calls=(), causes=(_INTERRUPTED,))


def _is_interrupt(error: BaseException) -> bool:
    return isinstance(error, KeyboardInterrupt | SystemExit) and is_interrupted_training(error)


def _with_frames(
    error: BaseException, choose: Callable[[TracebackType | None], list[Frame]], stock: _Stock
) -> list[str]:
    """IPython's traceback of the chosen frames. It draws a cause from that exception's own traceback."""
    causes = [(cause, cause.__traceback__) for cause in shown_chain(error)[1:]]
    try:
        for cause, traceback in causes:
            cause.__traceback__ = traceback_of(choose(traceback))
        return stock(traceback_of(choose(error.__traceback__)), 0)
    finally:
        for cause, traceback in causes:
            cause.__traceback__ = traceback


def _passes_through_us(error: BaseException) -> bool:
    frames = (frame for link in shown_chain(error) for frame, _ in walk_tb(link.__traceback__))
    return any(library_of(frame) == "torchdebug" for frame in frames)


def _not_retried() -> str:
    hooks = sys.modules.get("torchdebug.training.watch.hooks")
    is_in_run = hooks is not None and hooks.Hooks.active is not None
    return "a magic such as %run caught it" if is_in_run else "the cell is not under %%train_step"


def _cell_namer(compiler: Any, undo: ExitStack) -> Callable[[str], str | None]:
    """Return a function that turns a file name into `Cell In[2]`, or None if it is not a cell's."""
    if hasattr(compiler, "format_code_name"):
        return lambda filename: " ".join(compiler.format_code_name(filename) or ()) or None
    # IPython 7 keeps no record of its cells, and its kernel names them by a hash.
    names: dict[str, str] = {}

    def cache(original: Any, code: str, number: int = 0, *args: Any, **kwargs: Any) -> Any:
        filename = original(code, number, *args, **kwargs)
        names[filename] = f"Cell In[{number}]"
        return filename

    undo.enter_context(wrapped(compiler, "cache", cache))
    return names.get

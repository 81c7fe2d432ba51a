"""Showing the error report in place of IPython's traceback.

The formatter's `structured_traceback` is wrapped because that alone keeps `%debug`, `%pdb`, `%tb` and other
extensions' handlers working, and puts the report inside the cell's error output.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from traceback import walk_tb
from types import TracebackType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from torchdebug.errors.frames import Frame, frames_of, library_of, shown_chain, traceback_of
from torchdebug.errors.guarded import apology, report_if_relevant
from torchdebug.errors.host import Host, hosted_by
from torchdebug.notebook.settings import TorchDebug

_RULE = "-" * 75

_Stock = Callable[[TracebackType | None, int | None], list[str]]


@contextmanager
def installed(shell: InteractiveShell, settings: TorchDebug) -> Iterator[None]:
    formatter: Any = shell.InteractiveTB
    replaced = vars(formatter).get("structured_traceback")
    original = formatter.structured_traceback
    is_active = True

    def structured_traceback(*args: Any, **kwargs: Any) -> Any:
        if not is_active or len(args) < 3 or not isinstance(args[1], BaseException):
            return original(*args, **kwargs)
        kind, error, traceback, *_ = args

        def stock(shown: TracebackType | None, offset: int | None) -> Any:
            return original(kind, error, shown, offset, *args[4:], **_without_offset(kwargs))

        try:
            lines = _format(shell, settings, error, stock)
        except Exception as ours:
            return [*original(*args, **kwargs), apology(ours)]
        if lines is None:
            return original(*args, **kwargs)
        formatter.tb = traceback  # Where %debug looks.
        return lines

    formatter.structured_traceback = structured_traceback
    try:
        with hosted_by(_host(shell)):
            yield
    finally:
        is_active = False  # Another extension may have wrapped this in turn, and will go on calling it.
        if vars(formatter).get("structured_traceback") is structured_traceback:
            del formatter.structured_traceback
            if replaced is not None:
                formatter.structured_traceback = replaced


def _format(
    shell: InteractiveShell, settings: TorchDebug, error: BaseException, stock: _Stock
) -> list[str] | None:
    """None where IPython's own traceback is right as it is."""
    report = report_if_relevant(error) if settings.explain_errors else None
    if report is None:
        return _with_frames(error, frames_of, stock) if _passes_through_us(error) else None

    from torchdebug.errors.folding import worth_showing
    from torchdebug.reports.error_text import coloured, explanation_lines, plain, traceback_lines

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


def _without_offset(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name != "tb_offset"}


def _host(shell: InteractiveShell) -> Host:
    return Host(
        cell_name=partial(_cell_name, shell),
        unfold="to unfold: %config TorchDebug.fold_frames=False, then %tb",
        trace="%%train_step --trace",
        not_retried="the cell is not under %%train_step",
        expandable_segments="%memory --allocator expandable_segments:True",
    )


def _cell_name(shell: InteractiveShell, filename: str) -> str | None:
    if hasattr(shell.compile, "format_code_name") and (label := shell.compile.format_code_name(filename)):
        return " ".join(label)
    number = re.fullmatch(r"<ipython-input-(\d+)-\w+>", filename)  # IPython 7 keeps no record of its cells.
    return f"Cell In[{number[1]}]" if number else None

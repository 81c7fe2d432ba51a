"""Reports for uncaught errors, in a script's threads or in a cell. Imports torch only if the user has."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING

from torchdebug._util.patching import wrapped
from torchdebug._util.text import plain_message, printable

if TYPE_CHECKING:
    from torchdebug.reports.error import ErrorReport
_installed = ExitStack()


def report_if_relevant(error: BaseException) -> "ErrorReport | None":
    """Return the report, or None for an error that has nothing to do with torch."""
    if "torch.nn" not in sys.modules or "torch" not in sys.modules:  # The first outlives a failed import.
        return None
    from torchdebug.errors.relevance import involves_torch

    if not involves_torch(error):
        return None
    from torchdebug.errors.explain import explain

    return explain(error)


def apology(ours: Exception) -> str:
    """Return the one line that a user sees if torchdebug itself fails while explaining."""
    detail = plain_message(ours).partition("\n")[0]
    return printable(f"torchdebug could not explain this error fully ({type(ours).__name__}: {detail}).")


def install() -> None:
    """Explain uncaught errors that involve torch, in threads too. Other errors look as they did."""
    uninstall()
    _installed.enter_context(wrapped(sys, "excepthook", _explain_in_main_thread))
    _installed.enter_context(wrapped(threading, "excepthook", _explain_in_thread))


def uninstall() -> None:
    """Undo `install`. Does nothing if there is nothing to undo."""
    _installed.close()


def _explain_in_main_thread(
    previous: Callable[..., object], kind: object, error: BaseException, traceback: TracebackType | None
) -> None:
    if not print_report(error):
        previous(kind, error, traceback)


def _explain_in_thread(previous: Callable[..., object], uncaught: threading.ExceptHookArgs) -> None:
    name = uncaught.thread.name if uncaught.thread else threading.get_ident()
    if not print_report(uncaught.exc_value, f"Exception in thread {name}:"):
        previous(uncaught)


def print_report(error: BaseException | None, *heading: str) -> bool:
    """Print the report and return True, or return False for an error that has nothing to do with torch."""
    if error is None or sys.stderr is None:
        return False
    try:
        return _print(error, heading)
    except Exception as ours:
        print(apology(ours), file=sys.stderr)
        return False


def _print(error: BaseException, heading: tuple[str, ...]) -> bool:
    if (report := report_if_relevant(error)) is None:
        return False
    from torchdebug.reports.error import coloured, explanation_lines, plain, traceback_lines

    # Windows' older consoles print colour codes as they are.
    has_colour = sys.stderr.isatty() and os.name != "nt" and not os.environ.get("NO_COLOR")
    paint = coloured if has_colour else plain
    lines = [*heading, *traceback_lines(report, paint), *explanation_lines(report, paint)]
    # One write, so that reports from several threads do not interleave.
    sys.stderr.write("\n".join(lines) + "\n")
    sys.stderr.flush()
    return True

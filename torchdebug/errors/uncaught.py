"""The report for uncaught errors in a script, in any thread. Imports torch only if the script has."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType

from torchdebug._util.patching import wrapped
from torchdebug.errors.guarded import apology, report_if_relevant

_installed = ExitStack()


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
    """Returns False, having printed nothing, for an error that has nothing to do with torch."""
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

"""The report for uncaught errors in a script, in any thread. Imports torch only if the script has."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import Any

from torchdebug.errors.guarded import apology, report_if_relevant

_installed = ExitStack()


def install() -> None:
    """Explain uncaught errors that involve torch, in threads too. Other errors look as they did."""
    uninstall()
    _replace(sys, _explain_in_main_thread)
    _replace(threading, _explain_in_thread)


def uninstall() -> None:
    """Undo `install`. Does nothing if there is nothing to undo."""
    _installed.close()


def _replace(owner: Any, explain: Callable[..., bool]) -> None:
    previous, is_active = owner.excepthook, True

    def hook(*arguments: Any) -> None:
        try:
            if is_active and explain(*arguments):
                return
        except Exception as ours:
            print(apology(ours), file=sys.stderr)
        previous(*arguments)

    def restore() -> None:
        nonlocal is_active
        is_active = False  # Another library may have put its own hook on top, and will go on calling this.
        if owner.excepthook is hook:
            owner.excepthook = previous

    owner.excepthook = hook
    _installed.callback(restore)


def _explain_in_main_thread(kind: object, error: BaseException, traceback: TracebackType | None) -> bool:
    return _print_report(error)


def _explain_in_thread(uncaught: threading.ExceptHookArgs) -> bool:
    name = uncaught.thread.name if uncaught.thread else threading.get_ident()
    return _print_report(uncaught.exc_value, f"Exception in thread {name}:")


def _print_report(error: BaseException | None, *heading: str) -> bool:
    if error is None or sys.stderr is None or (report := report_if_relevant(error)) is None:
        return False
    from torchdebug.reports.error_text import coloured, explanation_lines, plain, traceback_lines

    # Windows' older consoles print colour codes as they are.
    has_colour = sys.stderr.isatty() and os.name != "nt" and not os.environ.get("NO_COLOR")
    paint = coloured if has_colour else plain
    lines = [*heading, *traceback_lines(report, paint), *explanation_lines(report, paint)]
    # One write, so that reports from several threads do not interleave.
    sys.stderr.write("\n".join(lines) + "\n")
    sys.stderr.flush()
    return True

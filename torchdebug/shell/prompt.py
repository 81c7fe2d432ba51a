"""What the prompt of a terminal and that of a kernel share: who can answer, and the commands."""

import multiprocessing
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TextIO

from IPython.core.getipython import get_ipython
from IPython.display import display

from torchdebug._introspect.frames import shown_chain
from torchdebug.errors.host import current_host, hosted_by
from torchdebug.errors.uncaught import print_report
from torchdebug.reports.parts import Part, PlainReport, Text
from torchdebug.shell.helpers import usage
from torchdebug.shell.ipython_private import accepts_input
from torchdebug.shell.scope import Scope

_LEAVING = ("exit", "quit", "exit()", "quit()", "continue")


class Conversation:
    """The state of an open prompt: the scope that code runs in, and the commands, such as `exit`."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.is_over = False
        self._being_handled = id(sys.exception())

    def held(self) -> AbstractContextManager[None]:
        """Return the context in which the whole conversation takes place."""
        return nullcontext()

    def banner(self) -> list[Part]:
        name = self.scope.helpers_name
        return [Text(f"Type Python, or exit to leave. Helpers are under {name}:"), usage(name)]

    def obey(self, line: str) -> bool:
        """Carry out `line` if it is a command, and return whether it was."""
        word = line.strip()
        is_abbreviation = word in ("q", "c") and word not in self.scope.names  # A variable wins.
        self.is_over = is_abbreviation or word.removeprefix("%") in _LEAVING
        return self.is_over

    def explain(self, mistake: BaseException) -> bool:
        """Print the report on an error in typed code if it involves torch, and return whether it does."""
        for link in shown_chain(mistake):  # A prompt in an `except` block would repeat that error each time.
            if id(link.__context__) == self._being_handled:
                link.__context__ = None
        with hosted_by(replace(current_host(), unfold="")):  # %tb does not know of this error.
            return print_report(mistake)


def in_kernel() -> bool:
    return hasattr(get_ipython(), "kernel")


def can_prompt() -> bool:
    """Whether someone is there to answer."""
    if in_kernel():
        shell: Any = get_ipython()
        # A forked worker has a copy of the kernel, with no way to reach the front end.
        return accepts_input(shell.kernel) and multiprocessing.parent_process() is None
    can_be_seen = is_terminal(sys.stdout) or is_terminal(sys.stderr)
    return is_terminal(sys.stdin) and can_be_seen and _in_foreground()


def is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty()
    except (ValueError, AttributeError):  # Closed, or replaced by something that only writes.
        return False


def show(*parts: Part) -> None:
    if in_kernel():
        display(PlainReport(parts))
    else:
        print(PlainReport(parts), flush=True)


def _in_foreground() -> bool:
    """Return False for a background job, which the system would stop if it read from the terminal."""
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (AttributeError, OSError):  # No job control: Windows, or a worker of torchrun.
        return True

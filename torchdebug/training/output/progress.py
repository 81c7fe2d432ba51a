"""A run's progress in a terminal, or in a file."""

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from torchdebug._util.text import printable
from torchdebug.reports.decision import Decision
from torchdebug.reports.finding import Finding
from torchdebug.reports.run import StepRecord
from torchdebug.training.output.listener import Listener, RunView

if TYPE_CHECKING:
    from torchdebug.training.output.status_line import StatusLine

_FIRST_SECONDS = 1
_TERMINAL_SECONDS = 0.2
_FILE_SECONDS = 30


class TextListener(Listener):
    """A terminal gets a bar that is redrawn and then removed; a file gets a plain line now and then.

    In a distributed job only rank 0 prints.
    """

    def __init__(self, say: Callable[[str], object], warn: Callable[[str], object]) -> None:
        self._say = say
        self._warn = warn
        self._due = time.monotonic() + _FILE_SECONDS
        self._line: StatusLine | None = None

    def started(self, run: RunView) -> None:
        super().started(run)
        if sys.stderr is not None and sys.stderr.isatty() and not run.progress().rank:
            from torchdebug.training.output.status_line import StatusLine  # Only a terminal needs rich.

            self._line = StatusLine(run.progress().max_steps)
            self._due = time.monotonic() + _FIRST_SECONDS

    def step_ended(self, record: StepRecord) -> None:
        now = time.monotonic()
        if now < self._due or self.run.progress().rank:
            return
        progress = self.run.progress()
        if self._line is not None:
            self._due = now + _TERMINAL_SECONDS
            self._line.show(str(progress), progress.steps)
        else:
            self._due = now + _FILE_SECONDS
            self._say(str(progress))

    def decided(self, decision: Decision) -> None:
        if not decision.retried:  # A decision to give up is in the error's report.
            return
        text = printable(str(decision))
        if decision.outcome:  # The conditions were printed when the retry began, so give only the last line.
            text = f"Step {decision.step}: {text.rpartition('-> ')[2]}"
        self._print(self._warn, text)

    def found(self, finding: Finding) -> None:
        self._print(self._warn, printable(str(finding)))

    def logged(self, line: str) -> None:
        self._print(self._say, line)

    def ended(self) -> None:
        if self._line is not None:
            self._line.close()

    def _print(self, write: Callable[[str], object], text: str) -> None:
        if self.run.progress().rank:
            return
        if self._line is not None:
            self._line.start_fresh_line()
        write(text)

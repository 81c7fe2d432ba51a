"""A run's progress in a terminal, or in a file."""

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from torchdebug._sizes import format_size
from torchdebug._text import printable
from torchdebug.reports.decision import Decision
from torchdebug.training.engine import Run
from torchdebug.training.listener import Listener

if TYPE_CHECKING:
    from torchdebug.training.status_line import StatusLine

_FIRST_SECONDS, _TERMINAL_SECONDS, _FILE_SECONDS = 1, 0.2, 30


def progress_line(run: Run) -> str:
    total = "" if run.options.max_steps is None else f" of {run.options.max_steps:,}"
    epoch = f", epoch {run.epochs.count + 1:,}" if run.epochs.count else ""
    rate = run.steps.count / max(time.perf_counter() - run.started, 1e-9)
    return (
        f"step {run.steps.count:,}{total}{epoch}, {rate:,.1f} steps/s, peak {format_size(run.monitor.peak)}"
    )


class TextListener(Listener):
    """A terminal gets a bar that is redrawn and then removed; a file gets a plain line now and then.

    Of several ranks only the first speaks.
    """

    def __init__(self, say: Callable[[str], object], warn: Callable[[str], object]) -> None:
        self._say, self._warn = say, warn
        self._due = time.monotonic() + _FILE_SECONDS
        self._line: StatusLine | None = None

    def started(self, run: Run) -> None:
        if sys.stderr is not None and sys.stderr.isatty() and not run.ranks.rank:
            from torchdebug.training.status_line import StatusLine  # Only a terminal needs rich.

            self._line = StatusLine(run.options.max_steps)
            self._due = time.monotonic() + _FIRST_SECONDS

    def stepped(self, run: Run) -> None:
        if (now := time.monotonic()) < self._due or run.ranks.rank:
            return
        if self._line is not None:
            self._due = now + _TERMINAL_SECONDS
            self._line.show(progress_line(run), run.steps.count)
        else:
            self._due = now + _FILE_SECONDS
            self._say(progress_line(run))

    def decided(self, run: Run, decision: Decision) -> None:
        text = printable(str(decision))
        if decision.retried and not run.ranks.rank:  # A decision to give up is in the error's report.
            self._start_fresh_line()
            self._warn(f"Step {decision.step}: {text.rpartition('-> ')[2]}" if decision.outcome else text)

    def logged(self, run: Run, line: str) -> None:
        if not run.ranks.rank:
            self._start_fresh_line()
            self._say(line)

    def ended(self, run: Run) -> None:
        if self._line is not None:
            self._line.close()

    def _start_fresh_line(self) -> None:
        if self._line is not None:
            self._line.start_fresh_line()

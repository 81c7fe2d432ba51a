"""A run's progress in a terminal, or in a file."""

import sys
import time
from collections.abc import Callable

from torchdebug._sizes import format_size
from torchdebug._text import printable
from torchdebug.reports.decision import Decision
from torchdebug.reports.terminal import Column, Console, RenderableType, progress
from torchdebug.training.engine import Run
from torchdebug.training.listener import Listener
from torchdebug.training.status_line import StatusLine

_FIRST_SECONDS, _TERMINAL_SECONDS, _FILE_SECONDS = 1, 0.2, 30
_BAR_WIDTH = 20


def progress_line(run: Run) -> str:
    total = "" if run.options.max_steps is None else f" of {run.options.max_steps:,}"
    epoch = f", epoch {run.epochs.count + 1:,}" if run.epochs.count else ""
    rate = run.steps.count / max(time.perf_counter() - run.started, 1e-9)
    return (
        f"step {run.steps.count:,}{total}{epoch}, {rate:,.1f} steps/s, peak {format_size(run.monitor.peak)}"
    )


class _Bar:
    """With `max_steps` it fills and tells the time left; without, it pulses and tells the time so far."""

    def __init__(self, total: int | None) -> None:
        cropped = Column(no_wrap=True, overflow="crop")  # Not every encoding has an ellipsis.
        clock = progress.TimeElapsedColumn if total is None else progress.TimeRemainingColumn
        columns = (
            progress.TextColumn("{task.description}", markup=False, table_column=cropped),
            progress.BarColumn(_BAR_WIDTH),
            clock(table_column=cropped),
        )
        # It is never started, and only lays the line out. Given no console, it would make rich's global one.
        self._progress = progress.Progress(*columns, console=Console())
        self._task = self._progress.add_task("", total=total)

    def of(self, run: Run) -> RenderableType:
        self._progress.update(self._task, description=progress_line(run), completed=run.steps.count)
        return self._progress.get_renderable()


class TextListener(Listener):
    """A terminal gets a bar that is redrawn and then removed; a file gets a plain line now and then.

    Of several ranks only the first speaks.
    """

    def __init__(self, say: Callable[[str], object], warn: Callable[[str], object]) -> None:
        self._say, self._warn = say, warn
        self._due = time.monotonic() + _FILE_SECONDS
        self._line: StatusLine | None = None
        self._bar: _Bar | None = None

    def started(self, run: Run) -> None:
        if sys.stderr is not None and sys.stderr.isatty() and not run.ranks.rank:
            self._line, self._bar = StatusLine(), _Bar(run.options.max_steps)
            self._due = time.monotonic() + _FIRST_SECONDS

    def stepped(self, run: Run) -> None:
        if (now := time.monotonic()) < self._due or run.ranks.rank:
            return
        if self._line and self._bar:
            self._due = now + _TERMINAL_SECONDS
            self._line.show(self._bar.of(run))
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

"""A run's progress in a terminal, or in a file."""

import sys
import time
from collections.abc import Callable

from torchdebug._sizes import format_size
from torchdebug._text import printable
from torchdebug.reports.decision import Decision
from torchdebug.reports.terminal import BarColumn, Console, Progress, TextColumn, TimeElapsedColumn
from torchdebug.training.engine import Run
from torchdebug.training.listener import Listener

_TERMINAL_SECONDS, _FILE_SECONDS = 0.2, 30


def progress_line(run: Run) -> str:
    total = "" if run.options.max_steps is None else f" of {run.options.max_steps:,}"
    epoch = f", epoch {run.epochs.count + 1:,}" if run.epochs.count else ""
    rate = run.steps.count / max(time.perf_counter() - run.started, 1e-9)
    return (
        f"step {run.steps.count:,}{total}{epoch}, {rate:,.1f} steps/s, peak {format_size(run.monitor.peak)}"
    )


class TextListener(Listener):
    """A terminal gets one line that is redrawn and then removed; a file gets a plain line now and then.

    Of several ranks only the first speaks.
    """

    def __init__(self, say: Callable[[str], object], warn: Callable[[str], object]) -> None:
        self._say, self._warn = say, warn
        self._is_terminal = sys.stderr.isatty()
        self._due = time.monotonic() + (1 if self._is_terminal else _FILE_SECONDS)
        self._bar: Progress | None = None

    def stepped(self, run: Run) -> None:
        if (now := time.monotonic()) < self._due or run.ranks.rank:
            return
        self._due = now + (_TERMINAL_SECONDS if self._is_terminal else _FILE_SECONDS)
        if not self._is_terminal:
            self._say(progress_line(run))
            return
        if self._bar is None:
            columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
            console = Console(file=sys.stderr, force_jupyter=False)
            # Redirecting keeps the user's prints above the line, but would send a piped stdout to stderr.
            self._bar = Progress(
                *columns,
                console=console,
                transient=True,
                auto_refresh=False,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._bar.add_task("", total=run.options.max_steps)
            self._bar.start()
        self._bar.update(
            self._bar.task_ids[0], description=progress_line(run), completed=run.steps.count, refresh=True
        )

    def decided(self, run: Run, decision: Decision) -> None:
        text = printable(str(decision))
        if decision.retried and not run.ranks.rank:  # A decision to give up is in the error's report.
            self._warn(f"Step {decision.step}: {text.rpartition('-> ')[2]}" if decision.outcome else text)

    def logged(self, run: Run, line: str) -> None:
        if not run.ranks.rank:
            self._say(line)

    def ended(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.stop()

"""Showing a run while it goes: the base of all listeners, and the one for a terminal or a file."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple, Protocol

from torchdebug._util.sizes import format_size
from torchdebug._util.text import printable
from torchdebug.reports.decision import Decision
from torchdebug.reports.finding import Finding
from torchdebug.reports.run import RunReport, StepRecord
from torchdebug.training.events import Observer

if TYPE_CHECKING:
    from torchdebug.training.output.status_line import StatusLine

_FIRST_SECONDS = 1
_TERMINAL_SECONDS = 0.2
_FILE_SECONDS = 30


class Progress(NamedTuple):
    """How far a run has got. `str()` of it is the line that is shown."""

    steps: int
    max_steps: int | None
    epochs: int
    seconds: float
    peak: int
    rank: int | None
    has_trained: bool

    def __str__(self) -> str:
        total = "" if self.max_steps is None else f" of {self.max_steps:,}"
        epoch = f", epoch {self.epochs + 1:,}" if self.epochs else ""
        rate = self.steps / max(self.seconds, 1e-9)
        return f"step {self.steps:,}{total}{epoch}, {rate:,.1f} steps/s, peak {format_size(self.peak)}"


class RunView(Protocol):
    """All that a listener can ask of a run."""

    def progress(self) -> Progress: ...

    def report(self) -> RunReport: ...


class Listener(Observer):
    """The base of what shows a run in a notebook, a terminal or a log. By itself it shows nothing."""

    run: RunView
    is_scripts = False
    """Whether its user gives options as keywords, and not as the flags of a magic."""

    def started(self, run: RunView) -> None:
        """Called before any of the user's code runs, and after each pause. `ended` is sure to follow."""
        self.run = run

    def logged(self, line: str) -> None:
        """Show a line at once, such as one of `--log`."""

    def paused(self) -> None:
        """Called when the run pauses. Other code may use the output from now on."""

    def in_place(self) -> AbstractContextManager[None]:
        """If the run goes on inside the block, keep showing it where it was shown last."""
        return nullcontext()

    def ended(self) -> None:
        """Called last, however the run ended, once torch has been unpatched."""


class StepLog(Observer):
    """`--log`: a line of figures for each step."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def step_ended(self, record: StepRecord) -> None:
        figures = (("allocated", record.allocated), ("peak", record.peak), ("reserved", record.reserved))
        sizes = ", ".join(f"{name} {format_size(size or 0)}" for name, size in figures)
        self._listener.logged(f"step {record.step}: {sizes}, {record.seconds * 1000:,.0f} ms")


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

    def paused(self) -> None:
        self._close_line()

    def ended(self) -> None:
        self._close_line()

    def _close_line(self) -> None:
        if self._line is not None:
            self._line.close()
            self._line = None

    def _print(self, write: Callable[[str], object], text: str) -> None:
        if self.run.progress().rank:
            return
        if self._line is not None:
            self._line.start_fresh_line()
        write(text)

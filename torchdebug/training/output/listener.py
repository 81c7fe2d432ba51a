"""How a run is shown while it goes."""

from typing import NamedTuple, Protocol

from torchdebug._util.sizes import format_size
from torchdebug.reports.run import RunReport, StepRecord
from torchdebug.training.events import Observer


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
        """Called before any of the user's code runs. `ended` is sure to follow."""
        self.run = run

    def logged(self, line: str) -> None:
        """Show a line at once, such as one of `--log`."""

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

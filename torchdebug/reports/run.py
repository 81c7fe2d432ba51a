"""The report of a training run."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torchdebug.reports.decision import Decision
from torchdebug.reports.finding import Finding, Leak
from torchdebug.reports.memory import Reading
from torchdebug.reports.parts import Part, Picture, Preformatted, Report
from torchdebug.reports.timeline import Advice, Timeline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

JSON_VERSION = 1
# These only choose the summary's words, so they are not stored.
_DISPLAY_FLAGS = "is_short", "could_be_faster", "is_scripts", "is_checked"

Ending = Literal["running", "paused", "finished", "stopped", "interrupted", "failed"]


@dataclass(frozen=True)
class StepRecord:
    """The figures of one step. In a long run a record covers `steps` steps, and has their largest sizes.

    `allocated` and `peak` are None for steps on the CPU that were not measured.
    """

    step: int
    steps: int
    seconds: float
    allocated: int | None
    reserved: int
    peak: int | None
    loss: float | None = None
    """The sum over the step's backwards. Like the next two, it is the last step's, and None if not seen."""
    lr: float | None = None
    """Of the first group of the first optimizer that stepped."""
    grad_norm: float | None = None
    """The 2-norm of all the gradients that the step's updates used, before clipping."""


@dataclass(frozen=True)
class PhaseRecord:
    name: str
    allocated: int
    """The bytes allocated when the phase ended."""
    peak: int | None
    """None if it stayed below the peak of an earlier phase of the step."""


@dataclass(frozen=True)
class Evaluation:
    step: int
    """The number of the training step that came before this evaluation."""
    peak: int


@dataclass(frozen=True)
class Resuming:
    """The cost of freeing memory for operators that ran out of it, and of calling them again."""

    steps: int
    seconds: float
    kinds_moved: tuple[str, ...]
    at_steps: tuple[int, ...]
    """The numbers of the steps in which it happened, up to the last thousand."""


@dataclass(frozen=True)
class ResetRecord:
    step: int
    before: Reading
    after: Reading


@dataclass(frozen=True)
class Activations:
    module: str
    layers: int
    nbytes: int


@dataclass(frozen=True)
class Trial:
    """Forward and backward of the first step in one checkpoint mode. No figures if it ran out of memory."""

    checkpoint: str
    peak: int | None
    seconds: float | None


@dataclass(frozen=True, repr=False)
class RunReport(Report):
    """What a training run did. Print it, or use `figure`, `records` and `save`. Sizes are in bytes."""

    ending: Ending
    device: str
    capacity: int
    limit: int | None
    checkpoint: str
    steps: int
    epochs: int
    seconds: float
    peak: int
    reserved: int
    spared: int
    """The most activations that checkpointing kept out of memory in a step."""
    resets: int
    freed: int
    history: tuple[StepRecord, ...] = ()
    phases: tuple[PhaseRecord, ...] = ()
    reset_history: tuple[ResetRecord, ...] = ()
    activations: tuple[Activations, ...] = ()
    decisions: tuple[Decision, ...] = ()
    comparison: tuple[Trial, ...] = ()
    other_peaks: tuple[tuple[str, int], ...] = ()
    """The name and the peak of each other device and rank."""
    moved: int = 0
    """The most bytes that had been moved to the host at once."""
    findings: tuple[Finding, ...] = ()
    is_checked: bool = False
    """Whether the checks that make findings were on, and saw a backward."""
    leak: Leak | None = None
    notes: tuple[str, ...] = ()
    resuming: Resuming | None = None
    evaluations: tuple[Evaluation, ...] = ()
    times: tuple[tuple[str, float], ...] = ()
    """The seconds spent in each phase, from the third step on."""
    timeline: Timeline | None = None
    breakdown: dict[str, int] = field(default_factory=dict, hash=False)
    """The bytes at the peak, by kind."""
    peak_place: tuple[str, str | None] | None = None
    """The phase and the module in which the peak was reached."""
    plain_peak: int | None = None
    """An estimate of the peak without torchdebug."""
    batch: int | None = None
    largest_batch: int | None = None
    """An estimate of the largest batch that fits with nothing moved."""
    batch_scale: float | None = None
    """That estimate as a multiple of today's batch, for inputs that do not show the batch size."""
    is_batch_lower_bound: bool = False
    """Whether a much larger batch than the estimate may fit too."""
    holders: tuple[tuple[str, int], ...] = ()
    """If memory was short, the name and the bytes of what held much of it, apart from what is trained."""
    error: str | None = None
    """The class and the message of the error that ended a failed run."""
    is_short: bool = False
    """Whether memory ran out or nearly did."""
    advice: tuple[Advice, ...] = ()
    could_be_faster: bool = False
    """Whether everything was recomputed, with room to spare."""
    is_scripts: bool = False
    """Whether it is from `TrainingRun`, so that advice names keywords and not the magic's flags."""
    is_peak_sampled: bool = False
    """Whether the true peak may be higher, as on a device that keeps none."""
    layers: tuple[dict[str, Any], ...] = field(default=(), hash=False)
    """One dict for each layer and sampled step, with the statistics of its output, gradient and update."""

    def __repr__(self) -> str:
        return str(self)

    def records(self) -> list[dict[str, Any]]:
        """One dict a step, for `pandas.DataFrame`."""
        return [asdict(record) for record in self.history]

    def figure(self) -> "Figure":
        from torchdebug.reports.run_figure import draw_run

        return draw_run(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page (`.html`) or versioned data (`.json`)."""
        path = Path(path).expanduser()
        if path.suffix.lower() == ".json":
            fields = asdict(self, dict_factory=_for_json)
            fields["layers"] = [_for_json(list(row.items())) for row in self.layers]
            for name in _DISPLAY_FLAGS:
                del fields[name]
            text = json.dumps({"format": "torchdebug-run", "version": JSON_VERSION, **fields}, indent=1)
        elif path.suffix.lower() in (".html", ".htm"):
            from torchdebug.reports.figures import to_png
            from torchdebug.reports.html import to_page

            parts = [Picture(to_png(self.figure()), self.headline()), *self.parts()]
            if self.error is not None:  # A cell shows its error itself, but the page stands alone.
                parts.insert(0, Preformatted(f"The run failed with {self.error}"))
            text = to_page("Training run", parts)
        else:
            raise ValueError(f"cannot tell what to write to {path.name!r}: end the name with .html or .json")
        path.write_text(text, encoding="utf-8")

    def headline(self) -> str:
        from torchdebug.reports.run_summary import headline

        return headline(self)

    def parts(self) -> list[Part]:
        from torchdebug.reports.run_summary import summary

        return summary(self)


def _for_json(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they become null."""
    return {
        name: None if type(value) is float and not math.isfinite(value) else value for name, value in fields
    }

"""The report of a training run."""

import json
import math
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torchdebug._sizes import format_size
from torchdebug._text import counted
from torchdebug.reports.decision import Decision
from torchdebug.reports.finding import Finding
from torchdebug.reports.leak import Leak
from torchdebug.reports.parts import Heading, Part, Picture, Preformatted, Report, Table, Text
from torchdebug.reports.reading import Reading

if TYPE_CHECKING:
    from matplotlib.figure import Figure

JSON_VERSION = 1

_DECISIONS_SHOWN = 6

Ending = Literal["running", "finished", "stopped", "interrupted", "failed"]


@dataclass(frozen=True)
class StepRecord:
    """One step, or in a long run several with their greatest figures. None where a CPU was not measured."""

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
    """At its end."""
    peak: int | None
    """None if it stayed below the peak of an earlier phase of the step."""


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
    """Sizes are in bytes. Print it, or use `figure`, `records` and `save`."""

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
    """Of other devices and ranks."""
    moved: int = 0
    """The most bytes that had been moved to the host at once."""
    findings: tuple[Finding, ...] = ()
    leak: Leak | None = None
    notes: tuple[str, ...] = ()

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
            text = json.dumps({"format": "torchdebug-run", "version": JSON_VERSION, **fields}, indent=1)
        elif path.suffix.lower() in (".html", ".htm"):
            from torchdebug.reports.figures import to_png
            from torchdebug.reports.html import to_page

            text = to_page("Training run", [Picture(to_png(self.figure()), self.headline()), *self.parts()])
        else:
            raise ValueError(f"cannot tell what to write to {path.name!r}: end the name with .html or .json")
        path.write_text(text, encoding="utf-8")

    def headline(self) -> str:
        epochs = f" in {counted(self.epochs, 'epoch')}" if self.epochs > 1 else ""
        ending = {
            "stopped": " (stopped by --max-steps)",
            "interrupted": " (interrupted)",
            "failed": " (failed)",
        }
        limit = "" if self.limit is None else f" of a {format_size(self.limit)} limit"
        return (
            f"{counted(self.steps, 'step')}{epochs} on {self.device}, {self.seconds:.1f} s"
            f"{ending.get(self.ending, '')}. Peak {format_size(self.peak)}{limit}, "
            f"{format_size(self.reserved)} {'resident' if self.device == 'cpu' else 'reserved'}."
        )

    def parts(self) -> list[Part]:
        parts: list[Part] = [Text(str(finding), "warning") for finding in self.findings]
        parts.append(Text(self.headline()))
        if self.ending != "running":
            parts += [Text(sentence) for sentence in self._summary()]
            parts += self._tables()
        parts += [Text(str(self.leak), "warning")] if self.leak else []
        if hidden := len(self.decisions[:-_DECISIONS_SHOWN]):
            parts.append(
                Text(f"{counted(hidden, 'earlier decision')} left out; see report.decisions.", "muted")
            )
        parts += [Preformatted(str(decision)) for decision in self.decisions[-_DECISIONS_SHOWN:]]
        return parts + [Text(note) for note in self.notes]

    def _summary(self) -> list[str]:
        if self.spared:
            saving = f"saved {format_size(self.spared)} of activations in a step, by recomputing them"
        else:
            saving = {"off": "was off", "fit": "recomputed nothing"}.get(self.checkpoint, "saved nothing")
        sentences = [f"Checkpointing {saving}."]
        if self.spared and any(phase.name == "update" and phase.peak for phase in self.phases):
            sentences.append("The peak is now in the optimizer's update, which checkpointing cannot lower.")
        if self.resets:
            sentences.append(f"{counted(self.resets, 'cache reset')} freed {format_size(self.freed)}.")
        others = [f"{name} {format_size(peak)}" for name, peak in self.other_peaks]
        return [" ".join(sentences), *([f"Peaks: {', '.join(others)}."] if others else [])]

    def _tables(self) -> list[Part]:
        parts: list[Part] = []
        if self.comparison:
            rows = [
                [trial.checkpoint, "out of memory", ""]
                if trial.peak is None or trial.seconds is None
                else [trial.checkpoint, format_size(trial.peak), f"{trial.seconds * 1000:,.0f} ms"]
                for trial in self.comparison
            ]
            parts.append(Heading("The first forward and backward in each mode"))
            parts.append(Table(("--checkpoint", "peak", "time"), rows, right_aligned=("peak", "time")))
        if self.activations:
            rows = [
                [
                    each.module + f" and {each.layers - 1} like it" * (each.layers > 1),
                    format_size(each.nbytes),
                ]
                for each in self.activations
            ]
            columns = ("Most saved activations, before checkpointing", "size")
            parts.append(Table(columns, rows, right_aligned=("size",)))
        return parts


def _for_json(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they become null."""
    return {
        name: None if type(value) is float and not math.isfinite(value) else value for name, value in fields
    }

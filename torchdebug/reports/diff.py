"""Where two models differ, as plain data."""

import re
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from torchdebug._util.text import counted, listed, printable
from torchdebug.reports.parts import Part, Picture, Report, Table, Text

Kind: TypeAlias = Literal[
    "eps",
    "attribute",
    "transposed",
    "unloaded",
    "weights",
    "activation",
    "order",
    "indices",
    "unpaired",
    "mode",
    "dtype",
    "overflow",
    "non_finite",
    "shape",
    "unknown",
]

_MOST_LINES = 10
_MOST_LOSSES = 5
_DIGITS = {"float64": 16, "float32": 7, "float16": 3, "bfloat16": 2}
_NUMBERS = re.compile(r"(?<=\.)\d+(?=[.\s\[):;,])|(?<=differs by )\S+")


@dataclass(frozen=True)
class Difference:
    kind: Kind
    layer: str
    """The candidate's layer that differs, or whose input does."""
    reference_layer: str
    error: float | None
    """The norm of the difference over that of the reference's tensor. None if the shapes do not compare."""
    message: str
    after: str | None = None
    """For a fault between layers, the last layer before it."""

    def __str__(self) -> str:
        return printable(self.message)


@dataclass(frozen=True)
class LayerPair:
    """One call of a layer of the candidate, and its partner."""

    layer: str
    reference_layer: str
    error: float | None
    """Of its output, when it is given the reference's input."""
    input_error: float | None
    """Of its input, when the layers before it give the reference's outputs."""
    tolerance: float
    """The largest `error` that counts as rounding."""


@dataclass(frozen=True, repr=False)
class DiffReport(Report):
    differences: list[Difference]
    """Earliest first."""
    pairs: list[LayerPair] = field(default_factory=list)
    unpaired_reference: list[str] = field(default_factory=list)
    unpaired_candidate: list[str] = field(default_factory=list)
    cancelled: list[str] = field(default_factory=list)
    """The layers at which the models differ in ways that leave the outputs the same."""
    output_error: float | None = None
    """Of the candidate's output, when it runs by itself."""
    dtypes: tuple[str, str] = ("float32", "float32")
    """The lowest precision of the reference, and of the candidate."""

    def __repr__(self) -> str:
        return str(self)

    def parts(self) -> list[Part]:
        parts: list[Part] = [Text(self._headline(), "warning" if self.differences else "plain")]
        parts += [Text(line) for line in self._lines()]
        if self.output_error:
            parts.append(Text(f"The outputs have a relative error of {self.output_error:.2g}."))
        if self.dtypes[0] != self.dtypes[1]:
            parts += self._losses()
        return parts + [Text(note, "muted") for note in self._notes()]

    def _repr_html_(self) -> str:
        from torchdebug.reports.diff_figure import draw_diff
        from torchdebug.reports.html import to_html

        parts = self.parts()
        if any(pair.error or pair.input_error for pair in self.pairs):
            parts.append(Picture(draw_diff(self), "The error of each layer, in the order of calls"))
        return to_html(parts)

    def _headline(self) -> str:
        if not self.pairs:
            verdict = "" if self.differences else " The outputs show no difference beyond rounding."
            return (
                f"No layers could be paired.{verdict} To look inside, load the same weights into both "
                "models, and pass them unscripted. A layer is a module with weights that the model calls."
            )
        paired = len({pair.layer for pair in self.pairs})
        total = len({pair.layer for pair in self.pairs}.union(self.unpaired_candidate))
        start = f"{paired:,} of {counted(total, 'layer')} paired"
        if self.differences:
            return f"{start}. {counted(len(self.differences), 'difference')}:"
        return f"{start}, with no difference beyond rounding."

    def _lines(self) -> list[str]:
        """Return a line for each difference. Those that only repeat one in another block share its line."""
        groups: dict[str, list[Difference]] = {}
        for difference in self.differences:
            groups.setdefault(_pattern(difference), []).append(difference)
        lines = []
        for difference in self.differences:
            first, *others = groups[_pattern(difference)]
            if len(others) < 2:
                lines.append(str(difference))
            elif difference is first:
                lines.append(f"{first} Likewise at {listed([each.layer for each in others], most=2)}.")
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = ["The rest are in `.differences`."]
        return lines

    def _losses(self) -> list[Part]:
        losses = [(pair.error, pair.layer) for pair in self.pairs if pair.error]
        losses += [
            (pair.input_error, f"the code before {pair.layer}") for pair in self.pairs if pair.input_error
        ]
        worst: dict[str, float] = {}
        for error, name in sorted(losses, reverse=True):
            worst.setdefault(name, error)
        rows = [(name, f"{error:.1e}") for name, error in worst.items()][:_MOST_LOSSES]
        if not rows:
            return []
        higher, lower = sorted(self.dtypes, key=lambda name: _DIGITS.get(name, 0), reverse=True)
        title = f"These lose the most in {lower}, against {higher}:"
        return [Text(title), Table(("layer", "error"), rows, right_aligned=("error",))]

    def _notes(self) -> list[str]:
        notes = []
        if self.cancelled:
            notes.append(
                f"The values differ at {listed(self.cancelled)}, but that does not reach the outputs."
            )
        for role, names in (("reference", self.unpaired_reference), ("candidate", self.unpaired_candidate)):
            if names:
                notes.append(f"Unpaired in the {role}: {listed(names)}.")
        return notes


def _pattern(difference: Difference) -> str:
    """Return its message without the numbers that change from block to block."""
    return _NUMBERS.sub("", difference.message)

"""What the debug shell shows: the frames of an error, and tables of variables grouped by kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, TypeAlias

from torchdebug._util.text import counted, listed
from torchdebug.reports.parts import Heading, Part, Preformatted, Report, Table, Text

Kind: TypeAlias = Literal["Tensors", "Modules", "Optimizers", "Loaders", "Containers of tensors", "Other"]

_COLUMNS: dict[Kind, tuple[str, ...]] = {
    "Tensors": ("tensor", "size", "gradient", "values"),
    "Modules": ("module", "parameters", "where", "mode"),
    "Optimizers": ("optimizer", "learning rate", "parameters", "state"),
    "Loaders": ("loader", "dataset", "batch size", "workers"),
    "Containers of tensors": ("container", "size", "holds"),
    "Other": ("value",),
}
_RIGHT_ALIGNED = ("size", "parameters", "state", "batch size", "workers")

_FRAMES_AT_EACH_END = 15


@dataclass(frozen=True)
class VariableRow:
    name: str
    cells: tuple[str | Text, ...]
    """One for each column of its kind."""


@dataclass(frozen=True)
class Group:
    kind: Kind
    variables: tuple[VariableRow, ...]
    left_out: tuple[str, ...] = ()
    """The names of the variables for which there was no room."""


@dataclass(frozen=True)
class VariablesReport(Report):
    groups: tuple[Group, ...]
    definitions: tuple[str, ...] = ()
    """The names of functions, classes and imported modules."""
    contradictions: tuple[str, ...] = ()
    """A sentence for each argument that contradicts its annotation."""

    def parts(self) -> Sequence[Part]:
        parts: list[Part] = []
        for group in self.groups:
            rows = [(variable.name, *variable.cells) for variable in group.variables]
            parts += [Heading(group.kind), Table(("name", *_COLUMNS[group.kind]), rows, _RIGHT_ALIGNED)]
            if group.left_out:
                parts.append(Text(f"Not shown: {listed(group.left_out, most=20)}.", "muted"))
        if self.definitions:
            parts.append(Text(f"Imports, functions and classes: {listed(self.definitions, 12)}.", "muted"))
        parts += [Text(sentence, "warning") for sentence in self.contradictions]
        return parts or [Text("There are no variables here.", "muted")]


@dataclass(frozen=True)
class FrameInfo:
    number: int
    function: str
    module_path: str | None
    """The path of the module whose `forward` this frame is, if it is one."""
    location: str
    line: int
    source: tuple[tuple[int, str], ...]
    """The numbered lines around `line`."""
    is_users: bool
    error: str
    """The title of the error that passed through this frame, such as `Caused by KeyError: 'x'`."""

    def __str__(self) -> str:
        """`(Linear.forward) head.1`, as in the module call stack of an error."""
        return self.function if self.module_path is None else f"({self.function}) {self.module_path}"


@dataclass(frozen=True)
class StackReport(Report):
    frames: tuple[FrameInfo, ...]
    selected: int

    def parts(self) -> Sequence[Part]:
        parts: list[Part] = []
        for error, frames in groupby(self.frames, lambda frame: frame.error):
            columns = ("", "frame", "module", "function", "where")
            parts += [Heading(error), Table(columns, self._rows(list(frames)), ("frame",))]
        return parts

    def _rows(self, frames: list[FrameInfo]) -> list[list[str | Text]]:
        """Return a row for each frame near either end or near the selected one, and fold the rest."""

        def is_listed(frame: FrameInfo) -> bool:
            from_an_end = min(frame.number - frames[0].number, frames[-1].number - frame.number)
            return from_an_end < _FRAMES_AT_EACH_END or abs(frame.number - self.selected) <= 2

        rows: list[list[str | Text]] = []
        for shown, run in groupby(frames, is_listed):
            if shown:
                rows += map(self._row, run)
            else:
                rows.append(["", "", "", Text(f"... {counted(len(list(run)), 'frame')} ...", "muted"), ""])
        return rows

    def _row(self, frame: FrameInfo) -> list[str | Text]:
        marker = "->" if frame.number == self.selected else ""
        cells = [marker, str(frame.number), frame.module_path or "", frame.function, frame.location]
        return [Text(cell, "plain" if frame.is_users or frame.module_path else "muted") for cell in cells]


@dataclass(frozen=True)
class FrameReport(Report):
    frame: FrameInfo
    variables: VariablesReport
    released: bool = False

    def parts(self) -> Sequence[Part]:
        frame = self.frame
        parts: list[Part] = [Heading(f"Frame {frame.number}: {frame}, {frame.location}")]
        if frame.source:
            width = len(str(frame.source[-1][0]))
            lines = [
                f"{'->' if number == frame.line else '  '} {number:>{width}} {text}".rstrip()
                for number, text in frame.source
            ]
            parts.append(Preformatted("\n".join(lines)))
        if self.released:
            sentence = "This frame's tensors were released to free their memory; only descriptions remain."
            parts.append(Text(sentence, "warning"))
        return [*parts, *self.variables.parts()]

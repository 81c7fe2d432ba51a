"""The typed table of a namespace, and the small reports of the debug shell's helpers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from torchdebug._util.text import listed
from torchdebug.reports.parts import Heading, Part, Report, Table, Text

Kind: TypeAlias = Literal["Tensors", "Modules", "Optimizers", "Loaders", "Containers of tensors", "Other"]

_COLUMNS: dict[Kind, tuple[str, ...]] = {
    "Tensors": ("tensor", "size", "gradient", "values"),
    "Modules": ("module", "parameters", "where", "mode"),
    "Optimizers": ("optimizer", "learning rate", "parameters", "state"),
    "Loaders": ("loader", "dataset", "batch size", "workers"),
    "Containers of tensors": ("container", "size", "holds"),
    "Other": ("value",),
}
_NUMBERS = ("size", "parameters", "state", "batch size", "workers")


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
            parts += [Heading(group.kind), Table(("name", *_COLUMNS[group.kind]), rows, _NUMBERS)]
            if group.left_out:
                parts.append(Text(f"Not shown: {listed(group.left_out, most=20)}.", "muted"))
        if self.definitions:
            parts.append(Text(f"Imports, functions and classes: {listed(self.definitions, 12)}.", "muted"))
        parts += [Text(sentence, "warning") for sentence in self.contradictions]
        return parts or [Text("There are no variables here.", "muted")]


@dataclass(frozen=True)
class PlainReport(Report):
    """A report that is no more than its parts."""

    content: Sequence[Part] = field(repr=False)

    def parts(self) -> Sequence[Part]:
        return self.content

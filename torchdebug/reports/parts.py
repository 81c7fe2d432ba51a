"""The parts that a report is laid out in. Text and HTML are both made from them, so they stay in step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Tone: TypeAlias = Literal["plain", "muted", "warning"]


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Text:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Preformatted:
    text: str


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Text]]
    right_aligned: Sequence[str] = ()
    """The columns that hold numbers."""
    may_fold: bool = True
    """Whether text folds the cells to fit the terminal. A table of many short columns reads better wide."""


@dataclass(frozen=True)
class Picture:
    """An image. Only HTML shows it."""

    png: bytes
    description: str


Part: TypeAlias = Heading | Text | Preformatted | Table | Picture


class Report:
    """The base of all reports. A subclass gives `parts`, and then prints as text and displays as HTML."""

    def __init_subclass__(cls) -> None:
        # IPython prefers a subclass's own __repr__, which every dataclass has, to an inherited _repr_pretty_.
        cls._repr_pretty_ = cls._repr_pretty_  # type: ignore[method-assign]

    def parts(self) -> Sequence[Part]:
        raise NotImplementedError

    def __str__(self) -> str:
        from torchdebug.reports.text import to_text

        return to_text(self.parts())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        from torchdebug.reports.html import to_html

        return to_html(self.parts())


@dataclass(frozen=True)
class PlainReport(Report):
    """A report that is no more than its parts."""

    content: Sequence[Part] = field(repr=False)

    def parts(self) -> Sequence[Part]:
        return self.content

"""The table that `torchdebug.layers` returns."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from torchdebug._util.sizes import format_size
from torchdebug._util.text import counted, listed
from torchdebug.reports.parts import Part, Report, Table, Text

_MOST_ROWS = 1000
_NUMBERS = ("Parameters", "Weights", "Output size", "Std", "Largest", "Dead")


@dataclass(frozen=True)
class LayerRow:
    """One layer. What concerns its output is of its first call, and None if it was not seen."""

    module: str
    """Its path, as in `named_modules()`."""
    type: str
    calls: int
    parameters: int
    trainable: int
    parameter_bytes: int
    """Like the two before, it leaves out a parameter that an earlier row has counted."""
    tied_to: str | None = None
    """The path of the earlier layer with which it shares a parameter."""
    shape: tuple[int | None, ...] | None = None
    dtype: str | None = None
    output_bytes: int | None = None
    std: float | None = None
    largest: float | None = None
    batch_std: float | None = None
    dead: float | None = None


@dataclass(frozen=True, repr=False)
class LayersReport(Report):
    """The layers of one call of a model, in the order in which they returned. Sizes are in bytes."""

    model: str
    """Its class."""
    rows: tuple[LayerRow, ...]

    def __repr__(self) -> str:
        return str(self)

    @property
    def parameters(self) -> int:
        return sum(row.parameters for row in self.rows)

    @property
    def trainable(self) -> int:
        return sum(row.trainable for row in self.rows)

    @property
    def parameter_bytes(self) -> int:
        return sum(row.parameter_bytes for row in self.rows)

    def records(self) -> list[dict[str, Any]]:
        """One dict a layer, for `pandas.DataFrame`."""
        return [asdict(row) for row in self.rows]

    def parts(self) -> list[Part]:
        shown = self.rows[:_MOST_ROWS]
        cells = [_cells(row) for row in shown]
        # A column with nothing in it, such as Dead where there is no ReLU, only takes up width.
        columns = [name for name in ("Layer", "Type", "Output", *_NUMBERS) if any(row[name] for row in cells)]
        lines = [[row[name] for name in columns] for row in cells]
        parts: list[Part] = [Table(columns, lines, _NUMBERS, may_fold=False)]
        if len(shown) < len(self.rows):
            parts.append(
                Text(f"{counted(len(self.rows) - len(shown), 'more layer')} in `records()`.", "muted")
            )
        share = "all" if self.trainable == self.parameters else f"{self.trainable:,}"
        parts.append(
            Text(
                f"{self.model}: {counted(len(self.rows), 'layer')}, {counted(self.parameters, 'parameter')} "
                f"({share} trainable) in {format_size(self.parameter_bytes)}."
            )
        )
        tied = [
            f"`{_name(row.module)}` with `{_name(row.tied_to)}`"
            for row in self.rows
            if row.tied_to is not None
        ]
        if tied:
            parts.append(Text(f"Tied weights are counted once: {listed(tied)}.", "muted"))
        spoilt = next((row for row in self.rows if not math.isfinite(row.largest or 0)), None)
        if spoilt is not None:
            parts.append(
                Text(f"The first output that is not finite is that of `{_name(spoilt.module)}`.", "warning")
            )
        return parts


def _cells(row: LayerRow) -> dict[str, str | Text]:
    parameters = f"{row.parameters:,}" if row.parameters else ""
    if row.tied_to is not None:
        parameters = f"tied + {parameters}" if parameters else "tied"
    return {
        "Layer": _name(row.module),
        "Type": row.type,
        "Output": _output(row),
        "Parameters": parameters,
        "Weights": format_size(row.parameter_bytes) if row.parameter_bytes else "",
        "Output size": "" if row.output_bytes is None else format_size(row.output_bytes),
        "Std": _number(row.std),
        "Largest": _number(row.largest),
        "Dead": "" if row.dead is None else f"{row.dead:.0%}",
    }


def _name(path: str) -> str:
    return path or "(root)"


def _output(row: LayerRow) -> str | Text:
    if row.shape is None:
        return "" if row.calls else Text("no call seen", "muted")
    sizes = ", ".join("*" if size is None else str(size) for size in row.shape)
    dtype = "" if row.dtype == "float32" else row.dtype
    return f"{dtype}[{sizes}], {row.calls} calls" if row.calls > 1 else f"{dtype}[{sizes}]"


def _number(value: float | None) -> str | Text:
    if value is None:
        return ""
    return f"{value:.3g}" if math.isfinite(value) else Text(str(value), "warning")

"""What is known about a failure, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torchdebug._util.tensor_info import TensorInfo
from torchdebug.reports.parts import Part, Preformatted, Report
from torchdebug.reports.run_context import RunContext


@dataclass(frozen=True)
class Variable:
    name: str
    value: TensorInfo | str
    """A tensor, or the `repr` of a number or a short string."""

    def __str__(self) -> str:
        if isinstance(self.value, str):
            return f"{self.name} = {self.value}"
        values = self.value.values
        # The range of indices or labels is often the cause; that of activations seldom is.
        is_telling = values and (values.nans or values.infinities or "int" in self.value.dtype)
        return f"{self.name}: {self.value}" + f" ({values})" * bool(is_telling)


@dataclass(frozen=True)
class SourceLine:
    number: int
    text: str
    failing: tuple[int, int] = (0, 0)
    """The columns of what was being evaluated."""


@dataclass(frozen=True)
class ShownFrame:
    place: str
    """`Cell In[2], line 14` or `File train.py:14`."""
    line: int
    function: str
    """`Net.forward(self, x)`; empty at the top level."""
    source: tuple[SourceLine, ...]
    variables: tuple[Variable, ...]


@dataclass(frozen=True)
class Gap:
    """Frames or module calls that are left out: `7 frames in torch`."""

    description: str
    hint: str = ""


@dataclass(frozen=True)
class Raised:
    """One exception of a chain."""

    kind: str
    message: str
    frames: tuple[ShownFrame | Gap, ...]
    leads_on_as: Literal["cause", "context"] | None = None
    """What it is to the next one."""


@dataclass(frozen=True)
class ShownCall:
    title: str
    path: str
    arguments: tuple[Variable, ...] = ()
    more_arguments: int = 0
    other_paths: tuple[str, ...] = ()
    """Where a module is shared, the other routes that the call may have taken."""


@dataclass(frozen=True, repr=False)
class ErrorReport(Report):
    """A failure explained. It holds no tensor, frame or module; `str()` of it is what a failed cell shows."""

    exceptions: tuple[Raised, ...]
    """In the order in which they were raised."""
    calls: tuple[ShownCall | Gap, ...] = ()
    module: str | None = None
    """The path of the module at fault."""
    causes: tuple[str, ...] = ()
    """Sentences that say what went wrong; none where the evidence is not enough."""
    run: RunContext | None = None

    def parts(self) -> Sequence[Part]:
        return [Preformatted(str(self))]

    def __str__(self) -> str:
        from torchdebug.reports.error_text import explanation_lines, traceback_lines

        return "\n".join([*traceback_lines(self), *explanation_lines(self)])

    def __repr__(self) -> str:
        return f"<ErrorReport of {self.exceptions[-1].kind}" + f" in {self.module}" * bool(self.module) + ">"

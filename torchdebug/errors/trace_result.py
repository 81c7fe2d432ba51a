"""Where an operation came from, and what tracing found, as plain data that an exception carries."""

from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from torchdebug._introspect.layer_names import Layer
from torchdebug._introspect.module_paths import ROOT, class_name, modules_along
from torchdebug._util.tensor_info import TensorInfo

_ATTRIBUTE = "_torchdebug_trace"
_Where = TypeVar("_Where")


@dataclass(frozen=True)
class Location:
    operation: str
    calls: tuple[tuple[str, str], ...]
    """The title and the path of each module call around the operation, outermost first."""
    filename: str | None = None
    """None where the location is only inferred from the graph."""
    line: int = 0
    code: str = ""
    layer: str = ""
    """The name of the innermost module, as a sentence holds it."""

    @classmethod
    def near(cls, layer: Layer | None, operation: str = "") -> "Location":
        """Return the location of an operation of which only the nearest module is known, if that."""
        if layer is None:
            return cls(operation, ())
        modules = [(ROOT, layer.model), *modules_along(layer.model, layer.path)]
        calls = tuple((f"{class_name(module)}.forward", path) for path, module in modules)
        return cls(operation, calls, layer=str(layer))

    @property
    def path(self) -> str | None:
        return self.calls[-1][1] if self.calls else None


@dataclass(frozen=True)
class NonFinite(Generic[_Where]):
    """Where a NaN or an infinity began."""

    location: _Where
    is_nan: bool
    in_gradient: bool = False
    was_given: bool = False
    """It was in a tensor from outside, and this operation was only the first to use it."""
    is_mask: bool = False
    """It is an infinity that the operation was asked to write."""
    infinity: "NonFinite[_Where] | None" = None
    """For a NaN made from an infinity: where that began."""
    nans: int = 0
    """How many NaNs the tensor holds, if it was found among those that the graph saved."""


@dataclass(frozen=True)
class Refusal:
    """An operation of forward that raised."""

    operation: str
    operands: tuple[TensorInfo, ...]


@dataclass(frozen=True)
class TraceResult:
    refused: Refusal | None = None
    failed: Location | None = None
    """The operation whose backward raised."""
    writer: Location | None = None
    """The operation that overwrote what `failed` had saved."""
    non_finite: NonFinite[Location] | None = None

    @staticmethod
    def of(error: BaseException) -> "TraceResult | None":
        """None if `error` was not raised under a tracer."""
        trace = vars(error).get(_ATTRIBUTE)
        return trace if isinstance(trace, TraceResult) else None

    @staticmethod
    def add(error: BaseException, **found: Any) -> None:
        vars(error)[_ATTRIBUTE] = replace(TraceResult.of(error) or TraceResult(), **found)

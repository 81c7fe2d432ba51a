"""Where an operation was run from, and what tracing found, which an exception carries as plain data."""

import linecache
import sys
import weakref
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, Generic, TypeVar

from torch import nn

from torchdebug._introspect.frames import library_of
from torchdebug._introspect.layer_names import Layer, ModelNames
from torchdebug._introspect.module_paths import ROOT, Route, class_name, modules_along, routes_to
from torchdebug._torch_private.module_calls import is_call
from torchdebug._util.tensor_info import TensorInfo

_ATTRIBUTE = "_torchdebug_trace"
_Where = TypeVar("_Where")


@dataclass(frozen=True)
class Location:
    """The module calls and the line from which an operation was run."""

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
        """Return the location of an operation that is known only by its nearest layer, which may be None."""
        if layer is None:
            return cls(operation, ())
        modules = [(ROOT, layer.model), *modules_along(layer.model, layer.path)]
        calls = tuple((f"{class_name(module)}.forward", path) for path, module in modules)
        return cls(operation, calls, layer=str(layer))

    @property
    def path(self) -> str | None:
        return self.calls[-1][1] if self.calls else None


@dataclass(frozen=True)
class Overflow:
    """An operation's result was too large for its dtype."""

    dtype: str
    limit: float
    largest_input: float


@dataclass(frozen=True)
class Spread:
    """Which parts of a tensor are not finite."""

    shape: tuple[int, ...]
    indices: tuple[tuple[int, ...], ...]
    """For each of the first two dimensions, the indices at which there is such a value."""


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
    source: str = ""
    """If it `was_given`: what the tensor is, in words, where that is known."""
    operands: tuple[TensorInfo, ...] = ()
    """The finite tensors from which the operation made it."""
    overflow: Overflow | None = None
    spread: Spread | None = None

    @property
    def may_be_meant(self) -> bool:
        """Whether it is an infinity that was asked for or handed in, and so may be a harmless mask."""
        return not self.is_nan and (self.is_mask or self.was_given)


@dataclass(frozen=True)
class TraceResult:
    """What a `Tracer` has learnt about an exception. It is stored on the exception."""

    refused: str | None = None
    """The operation of forward that raised, with its operands, in words."""
    failed: Location | None = None
    """The operation whose backward raised."""
    writer: Location | None = None
    """The operation that overwrote what `failed` had saved."""
    non_finite: NonFinite[Location] | None = None
    repeated: NonFinite[Location] | None = None
    """What `--check-finite` found by computing the failed batch again."""
    remarks: tuple[str, ...] = ()
    """Its sentences on the batch and the row, or on the update."""

    @staticmethod
    def of(error: BaseException) -> "TraceResult | None":
        """None if `error` was not raised under a tracer."""
        trace = vars(error).get(_ATTRIBUTE)
        return trace if isinstance(trace, TraceResult) else None

    @staticmethod
    def add(error: BaseException, **found: Any) -> None:
        vars(error)[_ATTRIBUTE] = replace(TraceResult.of(error) or TraceResult(), **found)


@dataclass(frozen=True, slots=True)
class OpCallSite:
    """The line and the stack of module calls from which an operation was run.

    The tracer records one for every operation, so module paths are worked out only later, by `location`.
    """

    operation: str
    filename: str
    line: int
    modules: tuple[weakref.ref[nn.Module], ...]
    """Innermost first."""

    @classmethod
    def here(cls, operation: str, outer: "tuple[FrameType, OpCallSite] | None" = None) -> "OpCallSite":
        """Read the site from the stack. `outer` is a frame, and a site to stand for it and its callers."""
        filename = ""
        line = 0
        modules: list[weakref.ref[nn.Module]] = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if outer is not None and frame is outer[0]:
                site = outer[1]
                return cls(operation, filename or site.filename, line or site.line, (*modules, *site.modules))
            if is_call(frame):
                modules.append(weakref.ref(frame.f_locals["self"]))
            elif not filename and library_of(frame) not in ("torch", "torchdebug", "contextlib"):
                filename = frame.f_code.co_filename
                line = frame.f_lineno
            frame = frame.f_back
        return cls(operation, filename, line, tuple(modules))

    def location(self, names: ModelNames) -> Location:
        """Work out the modules' paths. They start at the model that holds the outermost one, if any does."""
        modules = [module for reference in reversed(self.modules) if (module := reference()) is not None]
        outer = [(Route(""), model) for model in names.models.values()]
        calls: list[tuple[str, str]] = []
        for module in modules:
            found = (
                start.then(step) for start, parent in reversed(outer) for step in routes_to(module, parent)
            )
            stray = outer[-1][0].then(Route(f"<{class_name(module)}>")) if calls else Route("")
            route = next(found, stray)
            outer.append((route, module))
            calls.append((f"{class_name(module)}.forward", route.path or ROOT))
        code = linecache.getline(self.filename, self.line).strip()
        layer = str(names.locate(modules[-1], root=modules[0])) if modules else ""
        return Location(self.operation, tuple(calls), self.filename, self.line, code, layer)

"""The module calls and the line that an operation is run from."""

import linecache
import sys
import weakref
from dataclasses import dataclass
from types import FrameType

from torch import nn

from torchdebug._introspect.frames import library_of
from torchdebug._introspect.layer_names import ModelNames
from torchdebug._introspect.module_paths import ROOT, Route, class_name, routes_to
from torchdebug._torch_private.module_calls import is_call
from torchdebug.errors.trace_result import Location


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
    def here(cls, operation: str) -> "OpCallSite":
        filename = ""
        line = 0
        modules = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if is_call(frame):
                modules.append(weakref.ref(frame.f_locals["self"]))
            elif not filename and library_of(frame) not in ("torch", "torchdebug"):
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
                route.then(step) for route, parent in reversed(outer) for step in routes_to(module, parent)
            )
            stray = outer[-1][0].then(Route(f"<{class_name(module)}>")) if calls else Route("")
            outer.append((next(found, stray), module))
            calls.append((f"{class_name(module)}.forward", outer[-1][0].path or ROOT))
        code = linecache.getline(self.filename, self.line).strip()
        layer = str(names.locate(modules[-1], root=modules[0])) if modules else ""
        return Location(self.operation, tuple(calls), self.filename, self.line, code, layer)

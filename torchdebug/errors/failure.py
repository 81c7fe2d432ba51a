"""The evidence that diagnoses work from. Each piece is gathered when it is first asked for."""

import ast
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice

import torch

from torchdebug._introspect.frames import Frame
from torchdebug._introspect.layer_names import Layer
from torchdebug._introspect.module_paths import join_path
from torchdebug._introspect.peek import peek, scope_of
from torchdebug._introspect.source import SourcePosition, called_name, is_raising, place_of, quoted
from torchdebug._util.describe import describe_tensor, is_tensor
from torchdebug._util.oom import chain, is_sticky, out_of_memory
from torchdebug._util.tensor_info import TensorInfo, Values
from torchdebug.errors.graph import FailedBackward
from torchdebug.errors.host import current_host
from torchdebug.errors.module_stack import ModuleCall, calls_in, origin_of
from torchdebug.errors.trace_result import Location, TraceResult
from torchdebug.errors.variables import Variables, operands_of, same_shaped, statement_values, tensors_among
from torchdebug.reports.error import RunContext

_MOST_READ = 8
_ABOUT_NANS = re.compile(r"\b(is)?(nans?|inf)\b|finite|diverge", re.IGNORECASE)
_ABOUT_FORM = re.compile(r"\.(shape|size|ndim|dim|dtype|device|numel|requires_grad)\b")


class Failure:
    """Everything that can be learnt about one exception, which each diagnosis is handed.

    It has the frames, the module calls, the failing expression with its operands, and the backward pass, each
    worked out on first use. It keeps frames and tensors alive, so it must not outlive `explain`.
    """

    def __init__(self, raised: BaseException) -> None:
        self.error, self.frames = origin_of(raised)
        """The error from torch, which `raised` may only pass on, and the frames that led to it."""
        self.message = message_of(self.error)
        self.host = current_host()
        self.variables = Variables(self.frames)
        self.trace = TraceResult.of(raised) or TraceResult.of(self.error)
        self.run = RunContext.of(raised) or RunContext.of(self.error)
        self.is_device_broken = any(map(is_sticky, chain(raised)))
        self._described: dict[int, tuple[torch.Tensor, TensorInfo]] = {}

    @cached_property
    def calls(self) -> list[ModuleCall]:
        return calls_in(self.error, self.frames)

    @cached_property
    def backward(self) -> FailedBackward | None:
        return FailedBackward.of(self.error, self.frames, self.variables)

    @cached_property
    def layer(self) -> ModuleCall | None:
        """The innermost module call, if it failed inside one of torch's own layers, such as `nn.Linear`."""
        call = self.calls[-1] if self.calls else None
        if call is None or call.method != "forward" or call.hook:
            return None
        kinds = type(call.module).__mro__[:-2]  # Without `nn.Module` and `object`.
        is_torchs = any(kind.__module__.startswith("torch.nn.") for kind in kinds)
        return call if is_torchs and all(frame.library == "torch" for frame in call.frames) else None

    @cached_property
    def frame(self) -> Frame | None:
        """The innermost frame outside torch."""
        return next((frame for frame in reversed(self.frames) if frame.library != "torch"), None)

    @cached_property
    def place(self) -> SourcePosition:
        return place_of(self.frame) if self.frame else SourcePosition(())

    @cached_property
    def scope(self) -> Mapping[str, object]:
        return scope_of(self.frame) if self.frame else {}

    @cached_property
    def operation(self) -> ast.AST | None:
        """The expression that failed. None if the error arose in a module or backward that it called."""
        last = self.calls[-1] if self.calls else None
        is_deeper = last and (not last.frames or self.frame not in last.frames)
        return None if is_deeper or (self.backward and not self.backward.inner_frames) else self.place.node

    @property
    def operation_name(self) -> str | None:
        return called_name(self.operation)

    @cached_property
    def is_about_nans(self) -> bool:
        """Whether the message speaks of NaNs, or a `raise` or `assert` tested values that hold one."""
        if isinstance(self.error, FloatingPointError) or _ABOUT_NANS.search(self.message):
            return not self.is_device_broken
        code = " ".join(map(ast.unparse, self.place.expressions))
        is_of_values = _ABOUT_NANS.search(code) or not _ABOUT_FORM.search(code)
        is_a_test = self.frames and is_raising(self.frames[-1]) and is_of_values
        return bool((is_a_test or "between 0 and 1" in self.message) and self.with_nans)

    @cached_property
    def suspects(self) -> list[torch.Tensor]:
        """The first few tensors of the failing statement."""
        tensors = tensors_among(statement_values(self.frame, self.place)) if self.frame else {}
        return list(islice(tensors.values(), _MOST_READ))

    @cached_property
    def with_nans(self) -> list[torch.Tensor]:
        return [tensor for tensor in self.suspects if (values := self.values(tensor)) and values.nans]

    def operands(self, *, by_shape: bool = False) -> list[tuple[str, torch.Tensor]]:
        """Return the code and the tensor of each operand of the failed operation.

        With `by_shape`, an operand that is gone, such as `~mask`, is replaced by a tensor of the same shape.
        """
        found: list[tuple[str, torch.Tensor]] = []
        for node in operands_of(self.operation):
            value = peek(same_shaped(node, self.scope) if by_shape else node, self.scope)
            named = tensors_among({quoted(node)[1:-1]: value}, depth=1)
            found += [(f"`{name}`", tensor) for name, tensor in named.items()]
        return found

    def places(self, *, users_only: bool = False) -> list[tuple[Frame, SourcePosition]]:
        """Return the innermost few frames outside torch, or of the user's own code, from the inside out."""
        frames = [frame for frame in reversed(self.frames) if frame.library != "torch"]
        if users_only:
            frames = [frame for frame in frames if frame.library is None]
        return [(frame, place_of(frame)) for frame in frames[:_MOST_READ]]

    def inside(self, module: str, *functions: str) -> Frame | None:
        """Return the innermost frame of one of `functions` (any, if none is given) in the Python `module`."""
        return next((frame for frame in reversed(self.frames) if frame.runs(module, *functions)), None)

    def functional(self, *functions: str) -> tuple[str, dict[str, torch.Tensor]]:
        """Return which of these `torch.nn.functional` functions failed, if any, and its tensors by name."""
        frame = self.inside("torch.nn.functional", *functions)
        tensors = {name: value for name, value in frame.locals.items() if is_tensor(value)} if frame else {}
        return frame.code.co_name if frame else "", tensors

    def describe(self, tensor: torch.Tensor) -> TensorInfo:
        """Describe a tensor with its range of values, unless the device is in no state to be read."""
        if id(tensor) not in self._described:
            is_readable = not (self.is_device_broken or out_of_memory(self.error))
            self._described[id(tensor)] = tensor, describe_tensor(tensor, values=is_readable)
        return self._described[id(tensor)][1]

    def values(self, tensor: torch.Tensor) -> Values | None:
        return self.describe(tensor).values

    def layer_at(self, path: str) -> Layer:
        """Return the layer with this path in the module call stack, of which the empty path is the root."""
        outermost = next((call for call in self.calls if call.method != "__init__"), self.calls[0])
        layer = self.variables.names.locate(outermost.module)
        if outermost.route.path:  # The stack's paths start at the whole model already.
            return replace(layer, path=path)
        return replace(layer, path=join_path(layer.path, path))

    def name_of(self, call: ModuleCall) -> str:
        return str(self.layer_at(call.route.path))

    def where(self, location: Location) -> str:
        """Return words such as ``in blocks.1, at `out += x` (Cell In[1], line 9)``, as far as is known."""
        parts = []
        if location.layer:
            parts.append(f"in {location.layer}")
        if location.filename:
            place = self.host.place(location.filename, location.line)
            parts.append(f"at `{location.code}` ({place})" if location.code else f"({place})")
        return ", ".join(parts)


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"


def shape_of(tensor: torch.Tensor) -> list[int]:
    """Return the shape as a list, with -1 for a ragged dimension."""
    return [-1 if size is None else size for size in describe_tensor(tensor).shape]


def squeezed(shape: list[int]) -> list[int]:
    return [size for size in shape if size != 1]

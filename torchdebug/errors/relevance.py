"""Telling an error that involves torch from one that should look as it always did."""

import ast
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType

import torch

from torchdebug._introspect.frames import Frame, frames_of, shown_chain
from torchdebug._introspect.peek import is_a, scope_of
from torchdebug._introspect.source import is_raising, place_of
from torchdebug._torch_private.module_calls import is_module
from torchdebug._torch_private.module_names import DECORATORS
from torchdebug._util.exceptions import OptionError
from torchdebug._util.oom import is_sticky, out_of_memory
from torchdebug._util.text import plain_message
from torchdebug.errors.diagnoses import OF_LIBRARIES, data, hugging_face
from torchdebug.errors.failure import Failure
from torchdebug.errors.variables import tensors_among, values_in
from torchdebug.reports.error import RunContext

_RAISED_BY_OPERATIONS = (RuntimeError, IndexError, TypeError, ValueError, OverflowError)
_LIBRARIES = ("transformers", "trl", "peft", "lightning", "pytorch_lightning", "torchvision")


def involves_torch(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, OptionError | BaseExceptionGroup):
        return False
    run = RunContext.of(error)
    if run and (run.decisions or isinstance(error, FloatingPointError)):
        return True
    if any(_is_torchs(link) or _passes_through_torch(link) for link in shown_chain(error)):
        return True
    return _is_known_in_a_library(error)


def _is_known_in_a_library(error: BaseException) -> bool:
    frames = frames_of(error.__traceback__)
    if not any(frame.runs(library) for frame in frames for library in _LIBRARIES):
        return False
    failure = Failure(error)
    return any(any(diagnosis(failure)) for diagnosis in OF_LIBRARIES)


def _is_torchs(error: BaseException) -> bool:
    is_oom = out_of_memory(error) and not isinstance(error, MemoryError)
    return bool(is_oom) or is_sticky(error) or type(error).__module__.partition(".")[0] == "torch"


def _passes_through_torch(error: BaseException) -> bool:
    frames = frames_of(error.__traceback__)
    # A decorator such as `torch.no_grad()` has no part in what its function does.
    inside = (frame for frame in frames if not frame.runs(DECORATORS))
    if any(frame.library == "torch" or is_module(frame.receiver) for frame in inside):
        return True
    if isinstance(error, AttributeError) and hugging_face.is_model_output(error.obj):
        return hasattr(torch.Tensor, error.name or "")
    if data.unpacking_cause(plain_message(error), frames):
        return True
    return bool(frames) and _works_on_tensors(error, frames)


def _works_on_tensors(error: BaseException, frames: Sequence[Frame]) -> bool:
    """Whether the innermost frame failed in an operation on tensors, or raised over a test of one."""
    frame = frames[-1]
    place = place_of(frame)
    nodes: Sequence[ast.AST]
    if is_raising(frame):
        nodes = place.expressions
    elif isinstance(error, _RAISED_BY_OPERATIONS) and place.node:
        nodes = [place.node] if isinstance(place.node, ast.expr) else place.expressions
    else:
        return False
    values = values_in(nodes, scope_of(frame))
    if isinstance(error, RuntimeError) or is_raising(frame):
        return bool(tensors_among(values)) or any(map(_is_from_torch, values.values()))
    # Python raises these too, as for an index past the end of a list of tensors.
    return any(map(_is_from_torch, values.values())) or any(name in values for name in tensors_among(values))


def _is_from_torch(value: object) -> bool:
    if is_a(value, ModuleType):
        return str(vars(value).get("__name__")).partition(".")[0] == "torch"
    is_function = is_a(value, FunctionType, BuiltinFunctionType)
    return is_function and str(value.__module__).partition(".")[0] == "torch"

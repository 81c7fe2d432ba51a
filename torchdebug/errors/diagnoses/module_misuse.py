"""A module without a `forward`, or a module's class called in place of an instance."""

import ast
import difflib
from collections.abc import Iterator

from torch import nn

from torchdebug._introspect.module_paths import class_name
from torchdebug._introspect.peek import attribute, is_a, peek
from torchdebug._introspect.source import quoted
from torchdebug.errors.failure import Failure
from torchdebug.errors.operands import values_in
from torchdebug.errors.variables import tensors_among


def diagnose(failure: Failure) -> Iterator[str]:
    if 'missing the required "forward"' in failure.message and failure.calls:
        yield from _no_forward(failure)
    elif isinstance(call := failure.place.node, ast.Call):
        yield from _class_called(failure, call)


def _no_forward(failure: Failure) -> Iterator[str]:
    module = failure.calls[-1].module
    name = class_name(module)
    kinds = type(module).__mro__
    methods = [method for kind in kinds[: kinds.index(nn.Module)] for method in vars(kind)]
    constructor = getattr(attribute(module, "__init__"), "__code__", None)
    if is_a(module, nn.ModuleList, nn.ModuleDict):
        container = failure.name_of(failure.calls[-1])
        yield f"{container} only holds layers. Call them one by one, or use nn.Sequential."
    elif close := difflib.get_close_matches("forward", methods, n=1, cutoff=0.75):
        yield f"{name} has no `forward`, but it has `{close[0]}`. Rename that to `forward`."
    elif constructor and any(getattr(each, "co_name", "") == "forward" for each in constructor.co_consts):
        yield f"The `forward` of {name} is indented too far, so it is inside `__init__`."


def _class_called(failure: Failure, call: ast.Call) -> Iterator[str]:
    kind = peek(call.func, failure.scope)
    if not (is_a(kind, type) and issubclass(kind, nn.Module)):
        return
    is_loss = "Boolean value of Tensor" in failure.message and failure.inside(
        "torch.nn.modules.loss", "__init__"
    )
    is_model = "__init__() takes 1 positional" in failure.message and tensors_among(
        values_in(call.args, failure.scope)
    )
    if is_loss or is_model:
        variable = "criterion" if is_loss else "model"
        yield (
            f"{quoted(call.func)} is a class, so the tensors went to its constructor. "
            f"Make an instance first, `{variable} = {'nn.' * bool(is_loss)}{kind.__name__}()`, and call that."
        )

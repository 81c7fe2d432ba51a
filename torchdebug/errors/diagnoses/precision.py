"""Diagnoses for mixed precision: a number that half precision cannot hold, and a GradScaler out of order."""

import ast
import re
from collections.abc import Iterator

import torch

from torchdebug._introspect.peek import attribute, entries, peek
from torchdebug._introspect.source import called_name, statements_of
from torchdebug._torch_private.storages import gradient_of
from torchdebug._util.describe import describe_tensor, is_tensor
from torchdebug.errors.failure import Failure
from torchdebug.errors.variables import operands_of

_OVERFLOW = re.compile(r"value cannot be converted to type \w+::(Half|BFloat16) without overflow")
_DTYPES = {"Half": torch.float16, "BFloat16": torch.bfloat16}


def overflow(failure: Failure) -> Iterator[str]:
    """Explain a fill value, such as a mask's -1e9, that is out of the range of the tensor's dtype."""
    found = _OVERFLOW.search(failure.message)
    if found is None or failure.frame is None or failure.frame is not failure.frames[-1]:
        return
    dtype = _DTYPES[found[1]]
    name = str(dtype).removeprefix("torch.")
    most = torch.finfo(dtype).max
    nodes = [*operands_of(failure.operation), getattr(failure.place.statement, "value", None)]
    values = (peek(node, failure.scope) for node in nodes)
    number = next((each for each in values if type(each) in (int, float) and abs(each) > most), None)
    tensors = (code for code, tensor in failure.operands() if describe_tensor(tensor).dtype == name)
    tensor = next(tensors, "")
    value = "this value" if number is None else f"{number:g}"
    yield f"{tensor or 'The tensor'} is {name}, which cannot hold {value}: its range ends at ±{most:g}."
    if failure.frame.library is None:
        end = "max" if number is not None and number > 0 else "min"
        source = f"{tensor.strip('`')}.dtype" if tensor else dtype
        yield f"For a mask, use `torch.finfo({source}).{end}`."


def scaler(failure: Failure) -> Iterator[str]:
    frame = failure.inside("torch.amp.grad_scaler", "step", "update", "unscale_")
    if frame is None:
        return
    if "No inf checks were recorded for this optimizer" in failure.message:
        yield "No parameter of this optimizer has a gradient, so the scaler has nothing to check."
        yield from _why_no_gradient(failure, frame.locals.get("optimizer"))
    elif "No inf checks were recorded prior to update" in failure.message:
        yield (
            "No gradient has gone through `scaler.step(optimizer)` since the last `scaler.update()`. "
            "Call that in place of `optimizer.step()`, and `scaler.update()` only after it."
        )
    elif "but _scale is None" in failure.message:
        yield "This scaler has scaled no loss yet. Call `scaler.scale(loss).backward()` first."


def _why_no_gradient(failure: Failure, optimizer: object) -> Iterator[str]:
    groups = [dict(entries(group)) for _, group in entries(attribute(optimizer, "param_groups"))]
    own = [each for group in groups for _, each in entries(group.get("params")) if is_tensor(each)]
    trained = (each for each in failure.variables.parameters() if gradient_of(each) is not None)
    with_gradient = failure.variables.parameter_name(next(trained, None))
    names = [name for name in map(failure.variables.parameter_name, own) if name]
    if not any(describe_tensor(each).requires_grad for each in own):
        yield "They are all frozen. Create the optimizer from the parameters that should train."
    elif with_gradient and not names:
        yield (
            f"{with_gradient} has one, but the optimizer holds none of that model's parameters. "
            "If you have built the model again or replaced a layer, create the optimizer again after that."
        )
    elif with_gradient:
        yield f"{with_gradient} has one, but the optimizer holds others, such as {names[0]}."
    elif (call := _last_gradient_call(failure)) and called_name(call) == "zero_grad":
        yield f"`zero_grad` on line {call.lineno} clears them before the step. Move it after the step."
    else:
        yield "Call `scaler.scale(loss).backward()` before each `scaler.step`, on a loss that uses them."


def _last_gradient_call(failure: Failure) -> ast.Call | None:
    """Return the last call of `backward` or `zero_grad` above the failing line, if backward is one."""
    line = failure.frame.line if failure.frame else 0
    calls = [
        statement.value
        for statement in statements_of(failure.place.scope)
        if isinstance(statement, ast.Expr)
        and isinstance(statement.value, ast.Call)
        and statement.lineno < line
    ]
    calls = [call for call in calls if called_name(call) in ("backward", "zero_grad")]
    if not any(called_name(call) == "backward" for call in calls):
        return None
    return max(calls, key=lambda call: call.lineno)

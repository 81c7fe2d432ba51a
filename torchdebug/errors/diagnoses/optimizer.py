"""Diagnoses for an optimizer: no parameters, ones that do not suit the update, or an interrupted step."""

import ast
import re
from collections.abc import Iterator

import torch
from torch import nn

from torchdebug._introspect.module_paths import class_name, weights_in
from torchdebug._introspect.peek import attribute, entries, is_a, peek
from torchdebug._introspect.source import called_name
from torchdebug._torch_private.frames import is_creating_state, is_updating, parameter_in
from torchdebug._torch_private.module_calls import is_module, plain_attributes_of
from torchdebug._util.describe import describe_tensor, is_tensor
from torchdebug.errors.failure import Failure


def diagnose(failure: Failure) -> Iterator[str]:
    if "optimizer got an empty parameter list" in failure.message:
        yield from _no_parameters(failure)
    elif "Attempting to unscale FP16 gradients" in failure.message:
        yield (
            "The trainable parameters are float16, but GradScaler needs them in float32. Leave out `.half()` "
            "or `dtype=torch.float16`, or call `.float()` on those that train; autocast does the casting."
        )
    elif re.search("unscale.* not implemented for 'BFloat16'", failure.message):
        yield "The trainable parameters are bfloat16, which needs no loss scaling. Leave out the GradScaler."
    elif "device" in failure.message and failure.inside("torch.optim"):
        yield from _state_left_behind(failure)


def _no_parameters(failure: Failure) -> Iterator[str]:
    nodes = [node for each in failure.place.expressions for node in ast.walk(each)]
    owners = [
        peek(node.func.value, failure.scope)
        for node in nodes
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        if called_name(node) in ("parameters", "named_parameters")
    ]
    models = owners or list(failure.variables.names.models.values())
    if len(models) == 1 and is_module(model := models[0]):
        parameters = [each for each in weights_in(model) if is_a(each, nn.Parameter)]
        if not parameters:
            yield f"{class_name(model)} has no parameters. {_why_unregistered(model)}".rstrip()
            return
        if not any(describe_tensor(each).requires_grad for each in parameters):
            yield f"Every parameter of {class_name(model)} is frozen. Unfreeze those that should train first."
            return
    if any(type(peek(node, failure.scope)).__name__ in ("generator", "filter") for node in nodes):
        yield "The iterator of parameters gave none. If it was read before, it is used up: make it a list."


def _why_unregistered(model: nn.Module) -> str:
    methods = vars(type(model))
    misspelt = [name for name in methods if re.fullmatch(r"_*(init|int|inti|innit)_*", name, re.IGNORECASE)]
    if misspelt and "__init__" not in methods:
        return (
            f"Its `{misspelt[0]}` never ran: the name must be `__init__`, with two underscores on each side."
        )
    for name, value in plain_attributes_of(model).items():
        if any(is_a(item, nn.Module, nn.Parameter) for _, item in entries(value)):
            return (
                f"`self.{name}` is a plain {type(value).__name__}, which hides what it holds: "
                "use nn.ModuleList, nn.ModuleDict or nn.ParameterList."
            )
        if is_tensor(value) and describe_tensor(value).requires_grad:
            return f"`self.{name}` is a plain tensor: wrap it in nn.Parameter, after any `.to()`."
    return ""


def _state_left_behind(failure: Failure) -> Iterator[str]:
    for parameter, state in entries(attribute(_optimizer_in(failure), "state")):
        for name, value in entries(state):
            is_state = name != "step"  # The count of steps is meant to stay on the CPU.
            if is_state and is_tensor(parameter) and is_tensor(value) and value.device != parameter.device:
                yield (
                    f"The optimizer's state (`{name}`) is on {value.device}, but its parameters are on "
                    f"{parameter.device}. Move the model before `optimizer.load_state_dict` and the first "
                    "step. To move the state now: `optimizer.load_state_dict(optimizer.state_dict())`."
                )
                return


def _optimizer_in(failure: Failure) -> object:
    receivers = (frame.receiver for frame in failure.frames if frame.runs("torch.optim"))
    return next((each for each in receivers if is_a(each, torch.optim.Optimizer)), None)


def interrupted_update(failure: Failure) -> Iterator[str]:
    """Say what an optimizer's step that failed part way has left behind."""
    frames = [frame for frame in failure.frames if frame.runs("torch.optim")]
    optimizer = _optimizer_in(failure)
    if (
        optimizer is None or failure.calls or failure.backward
    ):  # In those two cases the step's closure failed.
        return
    step = f"{type(optimizer).__name__}.step"
    parameter = parameter_in(frames[-1].live)
    name = failure.variables.parameter_name(parameter)
    at = f"{name} ({describe_tensor(parameter)})" if name and is_tensor(parameter) else "a parameter"
    if any(is_updating(frame.live) for frame in frames):
        where = f", at {at}" if name else ""
        yield (
            f"{step} stopped part way{where}, so the update may be half applied, and "
            "running it again would apply that part twice. Reload the weights and the optimizer's state."
        )
    elif any(is_creating_state(frame.live) for frame in frames):
        left = "Nothing is left half built."
        if any(key is parameter and state for key, state in entries(attribute(optimizer, "state"))):
            left = "That state is left half built: make a new optimizer before you go on."
        yield f"{step} was creating its state for {at}. {left}"

"""Diagnoses for modules inside others: under DistributedDataParallel, or a metric that `.to()` missed."""

import inspect
import re
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchdebug._introspect.module_paths import class_name
from torchdebug._introspect.peek import UNKNOWN, attribute, entries, is_a
from torchdebug._introspect.values import type_name
from torchdebug._torch_private.module_calls import children_of, is_module, plain_attributes_of, registered_in
from torchdebug._util.describe import describe_tensor
from torchdebug._util.text import listed
from torchdebug.errors.failure import Failure
from torchdebug.errors.variables import tensors_among

_UNUSED = re.compile(r"Parameter indices which did not receive grad for rank \d+:((?: \d+)+)( \.\.\.)?")
_DEVICES = re.compile(r"different devices in metric|same device")


def unused_parameters(failure: Failure) -> Iterator[str]:
    """Name the parameters that DistributedDataParallel gives only by their numbers."""
    found = _UNUSED.search(failure.message)
    receivers = (frame.receiver for frame in reversed(failure.frames))
    wrapper = next((each for each in receivers if is_a(each, DistributedDataParallel)), None)
    if found is None or wrapper is None:
        return
    ignored = attribute(wrapper, "parameters_to_ignore")
    parameters = nn.Module.named_parameters(attribute(wrapper, "module"))
    names = [name for name, each in parameters if each.requires_grad and name not in ignored]
    indices = sorted(map(int, found[1].split()))
    if indices[-1] >= len(names):  # Some have been frozen since it was wrapped, so the numbers are off.
        return
    unused = listed([f"`{names[index]}`" for index in indices], 6)
    others = ", among others" if found[2] else ""
    yield f"The last backward gave no gradient to {unused}{others}, and DDP waits for every parameter."
    if attribute(wrapper, "find_unused_parameters") is False:
        yield (
            "If they are never used, remove them or call `requires_grad_(False)` before wrapping the model. "
            "If `forward` skips them only in some steps, pass find_unused_parameters=True."
        )


def wrapped_attribute(module: nn.Module, name: str) -> str | None:
    """Explain an attribute that is under `.module`, or a `.module` where there is no wrapper."""
    if name == "module":
        return (
            f"This {class_name(module)} is not wrapped in DataParallel or DDP, so it has no "
            "`.module`. For code that runs both ways, write `getattr(model, 'module', model)`."
        )
    inner = children_of(module).get("module")
    if inner is None:
        return None
    if name not in registered_in(inner) and inspect.getattr_static(inner, name, UNKNOWN) is UNKNOWN:
        return None
    return (
        f"`{name}` belongs to the {class_name(inner)} inside this {class_name(module)}. Use `.module.{name}`."
    )


def metric_left_behind(failure: Failure) -> Iterator[str]:
    """Explain a metric of torchmetrics whose state is not on the device of its inputs."""
    frame = failure.inside("torchmetrics.metric", "wrapped_func")
    if frame is None or not _DEVICES.search(failure.message):
        return
    metric = frame.locals.get("self")  # The function is a closure, so it has no receiver.
    own = attribute(metric, "_device")
    if not is_a(own, torch.device):
        return
    inputs = tensors_among({name: frame.locals.get(name) for name in ("args", "kwargs")})
    devices = {describe_tensor(tensor).device for tensor in inputs.values()}
    if len(devices) > 1:
        yield f"The inputs of {type_name(metric)} are on {listed(sorted(devices))}. Move them to one device."
    elif devices and str(own) not in devices:
        [device] = devices
        yield f"{type_name(metric)} keeps its state on {own}, but its inputs are on {device}."
        if device == "cpu":
            yield f"Move the inputs with `.to('{own}')`."
        else:
            yield _plain_holder(failure) or f"Move the metric with `.to({device!r})`."


def _plain_holder(failure: Failure) -> str | None:
    """Return advice if a module keeps the metric, or a collection of it, in a plain dict or list."""
    called = {id(frame.receiver) for frame in failure.frames if is_module(frame.receiver)}
    for layer, module in failure.variables.modules:
        for name, value in plain_attributes_of(module).items():
            items = [item for _, item in entries(value)]
            items += [inner for item in items for _, inner in entries(item)]
            if any(id(item) in called for item in items):
                registered = "nn.ModuleDict" if is_a(value, dict) else "nn.ModuleList"
                return (
                    f"{layer.name}.{name} is a plain {type_name(value)}, so `.to()` misses what it holds. "
                    f"Make it an {registered} or a MetricCollection."
                )
    return None

"""A loss that backward cannot start from: where was it cut off from the parameters?"""

import ast
import math
from collections.abc import Iterator

import torch

from torchdebug._introspect.peek import attribute, entries
from torchdebug._util.describe import describe_tensor
from torchdebug.errors.failure import Failure, shape_of
from torchdebug.errors.gradient_flow import Cut, flow_into
from torchdebug.errors.operands import operands_of
from torchdebug.errors.trace_result import Location


def diagnose(failure: Failure) -> Iterator[str | Location]:
    if "implicitly created only for scalar outputs" in failure.message:
        yield from _not_a_number(failure)
    if "does not require grad and does not have a grad_fn" not in failure.message:
        return
    if not torch.is_grad_enabled():
        yield "Gradients are switched off everywhere: call torch.set_grad_enabled(True) before forward."
    elif cut := _cut(failure):
        yield cut.location
        yield f"The loss is cut off from the parameters {failure.where(cut.location)}: {cut.reason}."
    elif _is_all_frozen(failure):
        if failure.inside("torch.autograd", "grad"):
            yield "Nothing here requires a gradient: call requires_grad_() on the inputs before forward."
        elif _has_adapter_for_inference(failure):
            yield (
                "Every parameter is frozen, because the PEFT adapter was loaded for inference. "
                "Load it with is_trainable=True; unfreezing the whole model would train its base too."
            )
        else:
            yield (
                "Every parameter of the model is frozen: "
                "call requires_grad_(True) on those that should train."
            )


def _is_all_frozen(failure: Failure) -> bool:
    """A model may be frozen on purpose, while a tensor outside it is trained."""
    parameters = list(failure.variables.parameters())
    others = [tensor for _, tensor in failure.variables.tensors]
    return bool(parameters) and not any(describe_tensor(each).requires_grad for each in parameters + others)


def _has_adapter_for_inference(failure: Failure) -> bool:
    tables = (attribute(module, "peft_config") for *_, module in failure.variables.modules)
    return any(
        attribute(config, "inference_mode") is True for table in tables for _, config in entries(table)
    )


def _not_a_number(failure: Failure) -> Iterator[str]:
    for name, tensor in failure.operands()[:1]:
        if failure.operation_name == "backward" and math.prod(shape := shape_of(tensor)) != 1:
            yield f"backward() starts from one number, but {name} is {shape}. Take its `.mean()` or `.sum()`."


def _cut(failure: Failure) -> Cut | None:
    # The innermost frame may be a trainer's, which was only handed the loss.
    for frame, place in failure.places_outside_torch():
        if isinstance(place.node, ast.Call):
            flows = (flow_into(node, frame, place, failure.variables) for node in operands_of(place.node))
            if cut := next((flow for flow in flows if isinstance(flow, Cut)), None):
                return cut
    return None

"""What counts as a layer, and what is noted about a call of one."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchdebug._introspect.module_paths import join_path, modules_in
from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.dispatch import has_own_dispatch
from torchdebug._torch_private.module_calls import children_of, tensors_of
from torchdebug.watched.hooks import LayerCall

_DEEPEST_VALUE = 4
_PARAMETER_HOLDERS = (nn.ParameterList, nn.ParameterDict)
_ATTENTION_INPUTS = ("query", "key", "value")


@dataclass(eq=False)
class Layer:
    """One call of a module that has weights, or one projection of a module that fuses several."""

    path: str
    module: nn.Module
    call: int
    """How many times the module had been called before."""
    weights: dict[str, Tensor]
    """The largest comes first. A projection's matrix is viewed as `nn.Linear` stores it."""
    input: Tensor | None
    outputs: list[Tensor]
    """Like `input`, these are on the host for the reference, and on the meta device for the candidate."""
    source: str = ""
    """A checksum of the input, by which layers that read the same tensor are known."""
    part: str = ""
    """Which projection this is, if the module has several."""
    columns: slice | None = None
    """The features of the module's output that this projection makes."""
    modules_before: dict[str, nn.Module] = field(default_factory=dict)
    """The other modules that started or ended since the layer before, by path."""
    is_random_before: bool = False
    is_random_inside: bool = False
    """Whether random numbers were drawn since the layer before, and during this one."""

    @property
    def weight(self) -> Tensor:
        return next(iter(self.weights.values()))

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def takes_indices(self) -> bool:
        return self.input is not None and not self.input.is_floating_point()

    @property
    def is_projection(self) -> bool:
        if self.input is None or self.takes_indices:
            return False
        return self.weight.shape == self.output.shape[-1:] + self.input.shape[-1:] and self.weight.dim() == 2

    def projection(self, start: int, stop: int) -> "Layer":
        """Return the part of a fused projection that makes these output features."""
        columns = slice(start, stop)
        weights = {name: each[columns] for name, each in self.weights.items() if each.dim()}
        outputs = [self.output[..., columns]]
        return replace(self, weights=weights, outputs=outputs, part=f"{start}:{stop}", columns=columns)


def find_layers(model: nn.Module) -> dict[str, dict[str, Tensor]]:
    """Return the weights of each innermost module that has any, by its path."""
    layers: dict[str, dict[str, Tensor]] = {}
    for path, module in modules_in(model):
        parts = path.split(".")
        is_inside_layer = any(".".join(parts[:length]) in layers for length in range(len(parts)))
        if not is_inside_layer and _is_layer(module):
            weights = {
                join_path(inner, name): tensor
                for inner, each in modules_in(module)
                for name, tensor in tensors_of(each).items()
                if isinstance(tensor, nn.Parameter) or tensor.is_floating_point()
            }
            layers[path] = _largest_first(weights)
    return layers


def is_attention(module: nn.Module) -> bool:
    """Whether this is `nn.MultiheadAttention`, which holds four projections and calls none as a module."""
    return isinstance(module, nn.MultiheadAttention) and type(module).forward is nn.MultiheadAttention.forward


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is dense and has values that ordinary operators can read."""
    is_special = tensor.is_nested or tensor.is_quantized or has_own_dispatch(tensor)
    return tensor.layout == torch.strided and not is_special and tensor.numel() > 0


def plain_tensors(value: object) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value, _DEEPEST_VALUE) if is_plain(tensor)]


def inputs_of(call: LayerCall) -> dict[str, Tensor]:
    """Return the input of each of the module's projections. Most have one, whose name is empty."""
    if is_attention(call.module):
        given = dict(zip(_ATTENTION_INPUTS, call.args, strict=False)) | call.kwargs
        return {name: given[name] for name in _ATTENTION_INPUTS}
    tensors = plain_tensors((call.args, call.kwargs))
    return {"": tensors[0]} if tensors else {}


def attention_weights(module: Any) -> dict[str, dict[str, Tensor]]:
    """Return the weights of the four projections of an `nn.MultiheadAttention`."""
    if module.in_proj_weight is None:
        matrices = [module.q_proj_weight, module.k_proj_weight, module.v_proj_weight]
    else:
        matrices = module.in_proj_weight.chunk(3)
    weights = {name: {"weight": each} for name, each in zip(_ATTENTION_INPUTS, matrices, strict=True)}
    weights["out_proj"] = {"weight": module.out_proj.weight}
    if module.in_proj_bias is not None:
        biases = [*module.in_proj_bias.chunk(3), module.out_proj.bias]
        for each, bias in zip(weights.values(), biases, strict=True):
            each["bias"] = bias
    return weights


def project(weights: dict[str, Tensor], input: Tensor) -> Tensor:
    return nn.functional.linear(input, weights["weight"], weights.get("bias"))


def oriented(weights: dict[str, Tensor], input: Tensor, output: Tensor) -> dict[str, Tensor]:
    """Transpose the matrix of a layer that computes `input @ weight`, as GPT-2's `Conv1D` does."""
    name, weight = next(iter(weights.items()))
    if not all(is_plain(each) and each.is_floating_point() for each in (weight, input, output)):
        return weights
    if weight.dim() != 2 or weight.shape != input.shape[-1:] + output.shape[-1:]:
        return weights
    if weight.size(0) == weight.size(1):  # The shape cannot tell, so try both on one row.
        row = input.reshape(-1, input.size(-1))[-1].to(weight)
        result = output.reshape(-1, output.size(-1))[-1].to(weight)
        biases = [each for each in weights.values() if each.shape == result.shape]
        if biases:
            result = result - biases[0]
        if torch.dist(weight @ row, result) <= torch.dist(row @ weight, result):
            return weights
    return weights | {name: weight.T}


def _is_layer(module: nn.Module) -> bool:
    if is_attention(module):
        return True
    if isinstance(module, _PARAMETER_HOLDERS):
        return False
    has_weights = _has_own_weights(module)
    for name, child in children_of(module).items():
        if any(_has_own_weights(each) for _, each in modules_in(child)):
            if name != "parametrizations" and not isinstance(child, _PARAMETER_HOLDERS):
                return False
            has_weights = True
    return has_weights


def _has_own_weights(module: nn.Module) -> bool:
    tensors = tensors_of(module)
    return "running_mean" in tensors or any(isinstance(each, nn.Parameter) for each in tensors.values())


def _largest_first(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    largest = max(weights, key=lambda name: weights[name].numel())
    return {largest: weights[largest]} | weights

"""Why two layers differ on the same input, or why the code between two layers does."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchdebug._introspect.layer_names import layer_name
from torchdebug._introspect.module_paths import class_name, join_path, module_at, modules_in, weights_in
from torchdebug._torch_private.module_calls import plain_attributes_of, tensors_of
from torchdebug._util.text import listed
from torchdebug.comparing.layers import Layer, is_plain
from torchdebug.comparing.measuring import coarsest, relative_error
from torchdebug.comparing.pairing import checksum
from torchdebug.reports.diff import Kind

_EPSILON = re.compile(r"(^|_)eps(ilon)?$")
_HARMLESS_SETTINGS = ("inplace", "momentum")
_SAMPLE = 4096
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "no activation": lambda x: x,
    "ReLU": F.relu,
    "the exact GELU": F.gelu,
    "GELU's tanh approximation": partial(F.gelu, approximate="tanh"),
    "GELU's sigmoid approximation": lambda x: x * torch.sigmoid(1.702 * x),
    "SiLU": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "leaky ReLU": F.leaky_relu,
    "ReLU6": F.relu6,
    "ELU": F.elu,
    "Mish": F.mish,
    "hardswish": F.hardswish,
}


class Cause(NamedTuple):
    kind: Kind
    text: str


class Gap(NamedTuple):
    """What one model ran between two paired layers."""

    role: str
    model: nn.Module
    modules: dict[str, nn.Module]
    unpaired: list[str]
    is_random: bool


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def other_epsilon(reference: nn.Module, candidate: nn.Module) -> tuple[str, float, float] | None:
    """Return the candidate's name for its `eps`, its value and the reference's, if they differ."""
    expected = _epsilons(reference)
    actual = _epsilons(candidate)
    if len(expected) != 1 or len(actual) != 1:
        return None
    [(name, value)] = actual
    [(_, other)] = expected
    return None if math.isclose(value, other, rel_tol=1e-5) else (name, value, other)


def in_weights(reference: Layer, candidate: Layer) -> Cause | None:
    """Compare the weights and buffers of two layers: by name if they have the same, or else in order."""
    names = list(candidate.weights)
    others = names if set(names) == set(reference.weights) else list(reference.weights)
    if len(names) != len(others):
        cause = in_weight(f"its {names[0]}", reference.weight, candidate.weight)
        if cause and cause.kind == "transposed":
            return cause
        if len(names) > len(others):
            return Cause("weights", f"it has {_extra(names, others)}, which the reference lacks")
        return Cause("weights", f"it lacks the reference's {_extra(others, names)}")
    is_training = reference.module.training or candidate.module.training
    for name, other in zip(names, others, strict=True):
        if is_training and name.startswith("running_"):  # The call has just updated it, and does not use it.
            continue
        if cause := in_weight(f"its {name}", reference.weights[other], candidate.weights[name]):
            return cause
    return None


def in_weight(name: str, expected: Tensor, actual: Tensor) -> Cause | None:
    if not all(is_plain(each) and each.is_floating_point() for each in (expected, actual)):
        if expected.dtype == actual.dtype and type(expected) is type(actual):
            return None
        return Cause("dtype", f"{name} is quantized in one of the models")
    if expected.numel() != actual.numel():
        return Cause("weights", f"{name} has the shape {list(actual.shape)}, not {list(expected.shape)}")
    dtype = coarsest([expected.dtype, actual.dtype])
    rounding = torch.finfo(dtype).eps
    error = relative_error(expected, actual)
    if error <= rounding:
        return None
    if actual.dim() > 1 and relative_error(expected, actual.transpose(-1, -2)) <= rounding:
        return Cause("transposed", f"{name} is transposed")
    if checksum(expected, dtype) == checksum(actual, dtype):
        return Cause(
            "weights", f"{name} has the same values in another order, as if reshaped and not transposed"
        )
    if actual.numel() > 1 and actual.min() == actual.max() and expected.min() != expected.max():
        return Cause("unloaded", f"{name} is all {actual.min().item():g}, as if it was never loaded")
    similarity = F.cosine_similarity(_sample(expected), _sample(actual), dim=0)
    if error > 0.5 and abs(similarity) < 0.7:
        return Cause("unloaded", f"{name} has unrelated values, as if it was never loaded")
    return Cause("weights", f"{name} differs by {error:.2g}")


def in_behaviour(reference: Layer, candidate: Layer) -> Cause | None:
    """Look at the modes, settings and classes of two layers whose weights are the same."""
    is_random = reference.is_random_inside or candidate.is_random_inside
    has_statistics = "running_mean" in reference.weights | candidate.weights
    if reference.module.training != candidate.module.training and (is_random or has_statistics):
        role = "candidate" if candidate.module.training else "reference"
        return Cause("mode", f"the {role} is in train mode and the other in eval mode. Call .eval() on both")
    cause = _in_settings("it", reference.module, candidate.module)
    if cause is None and is_random:
        return Cause("mode", "it draws random numbers, as dropout does in train mode. Call .eval() on both")
    return cause


def in_range(expected: Tensor, actual: Tensor) -> Cause | None:
    """Explain an infinity or a NaN that only the candidate has."""
    if not actual.is_floating_point() or actual.isfinite().all() or not expected.isfinite().all():
        return None
    largest = expected.abs().max().item()
    dtype = dtype_name(actual.dtype)
    if largest > torch.finfo(actual.dtype).max:
        return Cause("overflow", f"the values reach {largest:.3g}, which overflows {dtype}")
    return Cause("non_finite", f"the candidate gets NaN or infinite values in {dtype}")


def in_activation(earlier: list[Tensor], expected: Tensor, actual: Tensor) -> Cause | None:
    """Name the two activations that turn the `earlier` outputs into `expected` and `actual`, if two do."""
    samples = [_sample(each) for each in earlier if each.shape == expected.shape]
    if not samples or not expected.is_floating_point():
        return None
    results = [(name, function(each)) for each in samples for name, function in _ACTIVATIONS.items()]
    if len(samples) == 2:  # One may gate the other, as in Llama.
        for gate, value in (samples, samples[::-1]):
            results += [(name, function(gate) * value) for name, function in _ACTIVATIONS.items()]
    table = torch.stack([result for _, result in results])
    targets = (_sample(expected), _sample(actual))
    names = []
    for target in targets:
        distances = (table - target).norm(dim=1)
        if not distances.min() < torch.dist(*targets) / 3:
            return None
        names.append(results[int(distances.argmin())][0])
    if names[0] == names[1]:
        return None
    return Cause("activation", f"the candidate applies {names[1]}, and the reference {names[0]}")


def in_epsilons(reference: Gap, candidate: Gap) -> Cause | None:
    """Find a norm without weights whose `eps` differs."""
    for name, expected, actual in _leaf_pairs(reference, candidate):
        if epsilon := other_epsilon(expected, actual):
            key, value, other = epsilon
            return Cause("eps", f"{name} has {key}={value:g}, and the reference has {other:g}")
    return None


def in_gap(reference: Gap, candidate: Gap) -> Cause | None:
    """Look at what the two models ran between the same two layers."""
    return next(_in_gap(reference, candidate), None)


def _in_gap(reference: Gap, candidate: Gap) -> Iterator[Cause]:
    if reference.is_random != candidate.is_random:
        yield _randomness(reference if reference.is_random else candidate)
    yield from _in_namesakes(reference.model, candidate.modules)
    yield from _in_loose_weights(reference.model, candidate.modules)
    if bool(reference.unpaired) != bool(candidate.unpaired):
        gap = reference if reference.unpaired else candidate
        yield Cause("unpaired", f"only the {gap.role} calls {listed(gap.unpaired)} there")
    for name, expected, actual in _leaf_pairs(reference, candidate):
        if cause := _in_settings(name, expected, actual):
            yield cause
    # What a module such as a rotary embedding computes once is used in every block.
    tables = {path: each for path, each in modules_in(candidate.model) if not list(each.parameters())}
    tables = {path: each for path, each in tables.items() if tensors_of(each)}
    yield from _in_namesakes(reference.model, tables)
    if candidate.is_random:  # This comes last, as two models that draw alike get the same numbers.
        yield _randomness(candidate)


def _leaf_pairs(reference: Gap, candidate: Gap) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """Pair the modules without weights by their order, if both models called as many."""
    references = _leaves(reference.modules)
    candidates = _leaves(candidate.modules)
    if len(references) == len(candidates):
        for expected, (path, actual) in zip(references.values(), candidates.items(), strict=True):
            yield layer_name("candidate", path), expected, actual


def _randomness(gap: Gap) -> Cause:
    training = [path for path, module in gap.modules.items() if module.training]
    if not training:
        return Cause(
            "mode", f"the {gap.role} draws random numbers in eval mode. Give dropout `self.training`"
        )
    dropouts = [path for path in training if "Drop" in class_name(gap.modules[path])]
    where = f"dropout is on in {layer_name(gap.role, dropouts[0])}" if dropouts else "it draws random numbers"
    return Cause("mode", f"the {gap.role} is in train mode, so {where}. Call .eval() on both")


def _in_namesakes(reference: nn.Module, modules: dict[str, nn.Module]) -> Iterator[Cause]:
    """Compare each of `modules` with the reference's module of the same path and class, innermost first."""
    for path in sorted(modules, key=len, reverse=True):
        actual = modules[path]
        expected = module_at(reference, path)
        if expected is None or class_name(expected) != class_name(actual):
            continue
        name = layer_name("candidate", path)
        if cause := _in_settings(name, expected, actual):
            yield cause
        weights = tensors_of(expected)
        for key, tensor in tensors_of(actual).items():
            if key in weights and (cause := in_weight(join_path(name, key), weights[key], tensor)):
                yield cause


def _in_loose_weights(reference: nn.Module, modules: dict[str, nn.Module]) -> Iterator[Cause]:
    """Find parameters outside any layer, such as a class token, that the reference has nowhere."""
    for path, module in modules.items():
        for key, actual in module.named_parameters(recurse=False):
            others = [each for each in weights_in(reference) if each.numel() == actual.numel()]
            if others and all(in_weight(key, each, actual) for each in others):
                name = join_path(path, key)
                yield Cause(
                    "unloaded", f"{name} matches no weight of the reference, as if it was never loaded"
                )


def _in_settings(name: str, reference: nn.Module, candidate: nn.Module) -> Cause | None:
    expected = _settings(reference)
    for key, value in _settings(candidate).items():
        if key in expected and value != expected[key] and key not in _HARMLESS_SETTINGS:
            return Cause("attribute", f"{name} has {key}={value!r}, and the reference has {expected[key]!r}")
    classes = (type(reference), type(candidate))
    if classes[0] is not classes[1] and all(each.__module__.startswith("torch.") for each in classes):
        text = f"{name} is of class {class_name(candidate)}, and the reference's of {class_name(reference)}"
        return Cause("attribute", text)
    return None


def _settings(module: nn.Module) -> dict[str, object]:
    def is_simple(value: object) -> bool:
        if type(value) is tuple:
            return all(map(is_simple, value))
        return value is None or isinstance(value, bool | int | float | str)

    attributes = plain_attributes_of(module).items()
    public = {name: value for name, value in attributes if not name.startswith("_") and "path" not in name}
    return {name: value for name, value in public.items() if is_simple(value)}


def _epsilons(module: nn.Module) -> list[tuple[str, float]]:
    attributes = plain_attributes_of(module).items()
    return [(name, value) for name, value in attributes if isinstance(value, float) and _EPSILON.search(name)]


def _leaves(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Return those that compute something by themselves. A dropout that draws no numbers does not."""
    leaves = {path: each for path, each in modules.items() if not list(each.children())}
    return {path: each for path, each in leaves.items() if not isinstance(each, nn.Identity | nn.Dropout)}


def _extra(more: list[str], fewer: list[str]) -> str:
    is_subset = set(fewer) < set(more)
    return listed([name for name in more if name not in fewer] if is_subset else more[len(fewer) :])


def _sample(tensor: Tensor) -> Tensor:
    values = tensor.detach().reshape(-1)
    stride = len(values) // _SAMPLE | 1  # An odd stride visits every feature.
    return values[::stride].cpu().double()

"""Why the code between two paired layers, called a gap, gives other values in the two models."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchdebug._introspect.layer_names import layer_name
from torchdebug._introspect.module_paths import class_name, join_path, module_at, modules_in, weights_in
from torchdebug._torch_private.module_calls import tensors_of
from torchdebug._util.text import listed
from torchdebug.comparing.causes import Cause, in_settings, in_weight, other_epsilon, sample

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


class Gap(NamedTuple):
    """What one model ran between two paired layers."""

    role: str
    model: nn.Module
    modules: dict[str, nn.Module]
    unpaired: list[str]
    is_random: bool
    end: str
    """The path of the layer that follows, or "" if none does."""


def in_activation(earlier: list[Tensor], expected: Tensor, actual: Tensor) -> Cause | None:
    """Name the two activations that turn the `earlier` outputs into `expected` and `actual`, if two do."""
    samples = [sample(each) for each in earlier if each.shape == expected.shape]
    if not samples or not expected.is_floating_point():
        return None
    results = [(name, function(each)) for each in samples for name, function in _ACTIVATIONS.items()]
    if len(samples) == 2:  # One may gate the other, as in Llama.
        for gate, value in (samples, samples[::-1]):
            results += [(name, function(gate) * value) for name, function in _ACTIVATIONS.items()]
    table = torch.stack([result for _, result in results])
    targets = (sample(expected), sample(actual))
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


def in_modules(reference: Gap, candidate: Gap) -> Cause | None:
    """Return the likeliest cause among the modules that the two models ran."""
    return next(_in_modules(reference, candidate), None)


def _in_modules(reference: Gap, candidate: Gap) -> Iterator[Cause]:
    if reference.is_random != candidate.is_random:
        yield _randomness(reference if reference.is_random else candidate)
    yield from _in_namesakes(reference.model, candidate.modules)
    yield from _in_loose_weights(reference.model, candidate)
    if bool(reference.unpaired) != bool(candidate.unpaired):
        gap = reference if reference.unpaired else candidate
        yield Cause("unpaired", f"only the {gap.role} calls {listed(gap.unpaired)} there")
    for name, expected, actual in _leaf_pairs(reference, candidate):
        if cause := in_settings(name, expected, actual):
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
        if cause := in_settings(name, expected, actual):
            yield cause
        weights = tensors_of(expected)
        for key, tensor in tensors_of(actual).items():
            if key in weights and (cause := in_weight(join_path(name, key), weights[key], tensor)):
                yield cause


def _in_loose_weights(reference: nn.Module, gap: Gap) -> Iterator[Cause]:
    """Find parameters outside any layer, such as a class token, that the reference has nowhere."""
    for path, module in modules_in(gap.model):
        encloses_gap = not path or gap.end.startswith(f"{path}.")
        if not encloses_gap and path not in gap.modules:
            continue
        for key, actual in module.named_parameters(recurse=False):
            others = [each for each in weights_in(reference) if each.numel() == actual.numel()]
            if others and all(in_weight(key, each, actual) for each in others):
                text = f"{join_path(path, key)} matches no weight of the reference, as if it was never loaded"
                yield Cause("unloaded", text)


def _leaves(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Return those that compute something by themselves. A dropout that draws no numbers does not."""
    leaves = {path: each for path, each in modules.items() if not list(each.children())}
    return {path: each for path, each in leaves.items() if not isinstance(each, nn.Identity | nn.Dropout)}

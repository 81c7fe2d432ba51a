"""Why two layers differ on the same input."""

import math
import re
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchdebug._introspect.module_paths import class_name
from torchdebug._torch_private.module_calls import plain_attributes_of
from torchdebug._util.text import listed
from torchdebug.comparing.layers import Layer, is_attention, is_plain
from torchdebug.comparing.measuring import coarsest, relative_error
from torchdebug.comparing.pairing import checksum
from torchdebug.reports.diff import Kind

_EPSILON = re.compile(r"(^|_)eps(ilon)?$")
_HARMLESS_SETTINGS = ("inplace", "momentum")
_SAMPLE = 4096


class Cause(NamedTuple):
    kind: Kind
    text: str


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
    similarity = F.cosine_similarity(sample(expected), sample(actual), dim=0)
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
    if is_attention(reference.module) != is_attention(candidate.module):
        return None  # One side is all of the attention, and the other only its last projection.
    cause = in_settings("it", reference.module, candidate.module)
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


def in_settings(name: str, reference: nn.Module, candidate: nn.Module) -> Cause | None:
    """Compare the plain attributes of two modules, and then their classes."""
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


def _extra(more: list[str], fewer: list[str]) -> str:
    is_subset = set(fewer) < set(more)
    return listed([name for name in more if name not in fewer] if is_subset else more[len(fewer) :])


def sample(tensor: Tensor) -> Tensor:
    """Return a few thousand of its values, on the host."""
    values = tensor.detach().reshape(-1)
    stride = len(values) // _SAMPLE | 1  # An odd stride visits every feature.
    return values[::stride].cpu().double()

"""Tensors on different devices or of different dtypes: which is the odd one, and why?"""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Literal, TypeAlias

import torch
from torch import nn

from torchdebug._introspect.module_paths import modules_in
from torchdebug._introspect.peek import is_a
from torchdebug._introspect.source import called_name, last_binding, place_of, quoted
from torchdebug._torch_private.module_calls import plain_attributes_of, tensors_of
from torchdebug._util.describe import describe_tensor
from torchdebug.errors.discarded import discarded_conversion
from torchdebug.errors.failure import Failure
from torchdebug.errors.module_stack import ModuleCall
from torchdebug.errors.operands import shares_memory, values_in
from torchdebug.errors.provenance import source_of_input
from torchdebug.errors.variables import tensors_among

Aspect: TypeAlias = Literal["device", "dtype"]

_ABOUT: dict[Aspect, re.Pattern[str]] = {
    "device": re.compile(r"same device|expected device|on device|Input type \(.*should be the same"),
    "dtype": re.compile(r"dtype|scalar type|Input type \(|same type", re.IGNORECASE),
}
_FACTORIES = frozenset(
    {"zeros", "ones", "full", "empty", "arange", "eye", "rand", "randn", "tensor", "linspace"}
)
_CPP_NAMES = {"float64": "double", "float32": "float", "float16": "half", "int64": "long", "int32": "int"}
_MOST_MODULES = 2000


def diagnose(failure: Failure) -> Iterator[str]:
    for aspect, pattern in _ABOUT.items():
        if pattern.search(failure.message):
            # A loss's weights are class weights, which should follow the input and not the other way round.
            layer = None if "target" in failure.functional()[1] else failure.layer
            sentences = _in_a_layer(failure, layer, aspect) if layer else iter(())
            if found := list(sentences) or list(_in_an_operation(failure, aspect)):
                yield from found
                return


def _in_a_layer(failure: Failure, call: ModuleCall, aspect: Aspect) -> Iterator[str]:
    weights = list(_weights(call.module, aspect))
    inputs = list(tensors_among(call.arguments).items())
    if aspect == "dtype":
        if is_a(call.module, nn.Embedding, nn.EmbeddingBag):
            return
        inputs = inputs[:1] + [pair for pair in inputs[1:] if _is_floating(pair[1])]
    own = _of(weights[0], aspect) if weights else None
    differing = [(name, tensor) for name, tensor in inputs if _of(tensor, aspect) != own]
    if own is None or not differing:
        return
    argument, tensor = differing[0]
    given = _of(tensor, aspect)
    source = source_of_input(failure) if tensor is inputs[0][1] else ""
    weights_are = f"its weights on {own}" if aspect == "device" else f"{own} weights"
    yield f"{failure.name_of(call)} has {weights_are}, but its `{argument}`{source} is {_is(given, aspect)}."
    usual = _usual(failure, aspect, besides=call.module)
    stray = next((each for each in failure.calls if not each.route.registered), None)
    if stray and usual in (given, None):
        yield (
            f"{failure.name_of(stray)} is not a registered submodule, so `.to()` and the optimizer miss it. "
            + (
                "Keep it in an nn.ModuleList or nn.ModuleDict."
                if "[" in stray.path
                else "Create it in __init__."
            )
        )
    elif usual == given:
        advice = "Load its weights; it has none." if own == "meta" else _convert("it", given, aspect)
        yield f"The layer is the odd one: the rest of the model is {_is(given, aspect)}. {advice}"
    else:
        yield _reason(failure, f"the `{argument}`", tensor, own, aspect)


def _in_an_operation(failure: Failure, aspect: Aspect) -> Iterator[str]:
    _, tensors = failure.functional()
    in_loss = [(f"`{name}`", tensors[name]) for name in ("input", "target", "weight") if name in tensors]
    operands = [
        pair for pair in (in_loss if "target" in tensors else failure.operands()) if _counts(pair[1], aspect)
    ]
    if aspect == "dtype" and failure.functional("cross_entropy", "nll_loss", "embedding")[0]:
        # Indices and labels are meant to differ from what they go with.
        operands = [pair for pair in in_loss if _is_floating(pair[1])]
    elif len({_of(tensor, aspect) for _, tensor in operands}) < 2 and (
        node := failure.operation or failure.place.node
    ):
        named = tensors_among(values_in([node], failure.scope)).items()
        operands = [
            (f"`{name}`", tensor) for name, tensor in named if aspect == "device" or _is_floating(tensor)
        ]
        operands = [pair for pair in operands if _counts(pair[1], aspect)]
    kinds = list(dict.fromkeys(_of(tensor, aspect) for _, tensor in operands))
    if len(kinds) != 2 or (aspect == "dtype" and not _are_the_dtypes_at_fault(failure, kinds)):
        return
    usual = None if "target" in tensors else _usual(failure, aspect)
    if usual not in kinds:
        ordinary = [kind for kind in kinds if kind not in ("cpu", "meta", "float64") and "int" not in kind]
        usual = ordinary[0] if ordinary else kinds[0]
    name, odd = next(pair for pair in operands if _of(pair[1], aspect) != usual)
    other = next(name for name, tensor in operands if _of(tensor, aspect) == usual)
    yield f"{name} is {_is(_of(odd, aspect), aspect)}, but {other} is {_is(usual, aspect)}."
    yield _reason(failure, name, odd, usual, aspect)


def _are_the_dtypes_at_fault(failure: Failure, dtypes: list[str]) -> bool:
    """Many operations take two dtypes, so the message has to name both."""
    names = (rf"\b(?:{dtype}|{_CPP_NAMES.get(dtype, dtype)})(?:Tensor)?\b" for dtype in dtypes)
    return all(re.search(name, failure.message, re.IGNORECASE) for name in names)


def _reason(failure: Failure, name: str, odd: torch.Tensor, wanted: str, aspect: Aspect) -> str:
    """Why `odd` differs, where that can be seen, and what to do."""
    if advice := discarded_conversion(failure, odd, aspect):
        return advice
    for call in reversed(failure.calls):
        for attribute, tensor in tensors_among(plain_attributes_of(call.module)).items():
            if shares_memory(tensor, odd):
                return (
                    f"{failure.layer_at(call.route.path).name}.{attribute} is a plain attribute, not a "
                    "registered buffer or parameter, so `.to()` left it behind. Use register_buffer()."
                )
    if made := _factory_call(failure, odd, aspect):
        return f"{quoted(made)} (line {made.lineno}) made it without `{aspect}=`; pass that of the input."
    if _of(odd, aspect) == "uint8" and "float" in wanted:
        cast = ".float()" if wanted == "float32" else f".to(torch.{wanted})"
        return f"If these are pixels from 0 to 255, scale them as you convert them: `{cast} / 255`."
    if _of(odd, aspect) == "float64":
        return f"{_convert(name, wanted, aspect)} float64 often comes from NumPy, where it is the default."
    if aspect == "device" and wanted == "cpu":
        return f"Move the model with `.to({_of(odd, aspect)!r})`, or leave the data on the CPU."
    return _convert(name, wanted, aspect)


def _factory_call(failure: Failure, odd: torch.Tensor, aspect: Aspect) -> ast.stmt | None:
    """The statement inside a module that made `odd` from nothing, and said nothing of `aspect`."""
    frame = failure.frame
    if frame is None or not any(frame in call.frames for call in failure.calls):
        return None
    for name, tensor in tensors_among(frame.locals).items():
        binding = last_binding(place_of(frame).scope, name, frame.line) if tensor is odd else None
        calls = [node for node in ast.walk(binding) if isinstance(node, ast.Call)] if binding else []
        is_converted = any(keyword.arg == aspect for call in calls for keyword in call.keywords) or any(
            called_name(call) in ("to", "cpu", "cuda", "float", "double", "half", "long") for call in calls
        )
        if not is_converted and any(
            called_name(call) in _FACTORIES and ast.unparse(call).startswith("torch.") for call in calls
        ):
            return binding
    return None


def _usual(failure: Failure, aspect: Aspect, besides: nn.Module | None = None) -> str | None:
    """What most of the outermost module's weights are."""
    if not failure.calls:
        return None
    excluded = set(map(id, _weights(besides, aspect))) if besides is not None else set()
    weights = (each for each in _weights(failure.calls[0].module, aspect) if id(each) not in excluded)
    counts = Counter(_of(each, aspect) for each in weights)
    return counts.most_common(1)[0][0] if counts else None


def _weights(module: nn.Module, aspect: Aspect) -> Iterator[torch.Tensor]:
    tensors = (
        each for _, part in islice(modules_in(module), _MOST_MODULES) for each in tensors_of(part).values()
    )
    return (tensor for tensor in tensors if aspect == "device" or _is_floating(tensor))


def _counts(tensor: torch.Tensor, aspect: Aspect) -> bool:
    """A number on the CPU goes with any device, and a mask with any dtype."""
    info = describe_tensor(tensor)
    if aspect == "dtype":
        return info.dtype != "bool"
    return bool(info.shape) or info.device != "cpu"


def _is_floating(tensor: torch.Tensor) -> bool:
    return "float" in describe_tensor(tensor).dtype


def _of(tensor: torch.Tensor, aspect: Aspect) -> str:
    info = describe_tensor(tensor)
    return info.device if aspect == "device" else info.dtype


def _is(value: str, aspect: Aspect) -> str:
    return f"on {value}" if aspect == "device" else value


def _convert(name: str, value: str, aspect: Aspect) -> str:
    return (
        f"Move {name} with `.to({value!r})`."
        if aspect == "device"
        else f"Convert {name} with `.to(torch.{value})`."
    )

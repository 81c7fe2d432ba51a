"""Diagnoses for a tensor that was not moved or converted: to a device, to a dtype, or for NumPy."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Literal, TypeAlias

import torch
from torch import nn

from torchdebug._introspect.module_paths import weights_in
from torchdebug._introspect.peek import is_a, peek, scope_of
from torchdebug._introspect.source import called_name, last_binding, place_of, quoted, statements_of
from torchdebug._torch_private.module_calls import plain_attributes_of
from torchdebug._util.describe import describe_tensor, is_tensor
from torchdebug.errors.failure import Failure
from torchdebug.errors.module_stack import ModuleCall
from torchdebug.errors.provenance import source_of_input
from torchdebug.errors.variables import shares_memory, tensors_among, values_in

Aspect: TypeAlias = Literal["device", "dtype"]

_ABOUT: dict[Aspect, re.Pattern[str]] = {
    "device": re.compile(r"same device|expected device|on device|Input type \(.*should be the same"),
    "dtype": re.compile(r"dtype|scalar type|Input type \(|same type", re.IGNORECASE),
}
_FACTORY = re.compile(r"torch\.(zeros|ones|full|empty|arange|eye|randn?|tensor|linspace)\(")
_CPP_NAMES = {"float64": "double", "float32": "float", "float16": "half", "int64": "long", "int32": "int"}
_MOST_WEIGHTS = 4000
_CASTS = ("float", "double", "half", "bfloat16", "long", "type", "type_as")
_NUMPY_REFUSED = re.compile(r"numpy\(\) on Tensor that requires grad|convert \S+ device type tensor to numpy")


def mismatch(failure: Failure) -> Iterator[str]:
    """For tensors on different devices or of different dtypes, say which is the odd one, and why."""
    for aspect, pattern in _ABOUT.items():
        if pattern.search(failure.message):
            # A loss's weights are class weights, which should follow the input and not the other way round.
            layer = None if "target" in failure.functional()[1] else failure.layer
            in_layer = list(_in_a_layer(failure, layer, aspect)) if layer else []
            if found := in_layer or list(_in_an_operation(failure, aspect)):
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
        name = failure.name_of(stray)
        advice = "Keep it in an nn.ModuleList or nn.ModuleDict" if "[" in name else "Create it in __init__"
        yield f"{name} is not a registered submodule, so `.to()` and the optimizer miss it. {advice}."
    elif usual == given:
        advice = "Load its weights; it has none." if own == "meta" else _convert("it", given, aspect)
        yield f"The layer is the odd one: the rest of the model is {_is(given, aspect)}. {advice}"
    else:
        yield _reason(failure, f"the `{argument}`", tensor, own, aspect)


def _in_an_operation(failure: Failure, aspect: Aspect) -> Iterator[str]:
    operands = _operands_to_compare(failure, aspect)
    kinds = list(dict.fromkeys(_of(tensor, aspect) for _, tensor in operands))
    if len(kinds) != 2 or (aspect == "dtype" and not _are_the_dtypes_at_fault(failure, kinds)):
        return
    usual = None if "target" in failure.functional()[1] else _usual(failure, aspect)
    if usual not in kinds:
        ordinary = [kind for kind in kinds if kind not in ("cpu", "meta", "float64") and "int" not in kind]
        usual = ordinary[0] if ordinary else kinds[0]
    name, odd = next(pair for pair in operands if _of(pair[1], aspect) != usual)
    other = next(name for name, tensor in operands if _of(tensor, aspect) == usual)
    yield f"{name} is {_is(_of(odd, aspect), aspect)}, but {other} is {_is(usual, aspect)}."
    yield _reason(failure, name, odd, usual, aspect)


def _operands_to_compare(failure: Failure, aspect: Aspect) -> list[tuple[str, torch.Tensor]]:
    """Return the named tensors of the failed operation that should agree in `aspect`."""
    _, tensors = failure.functional()
    in_loss = [(f"`{name}`", tensors[name]) for name in ("input", "target", "weight") if name in tensors]
    if aspect == "dtype" and failure.functional("cross_entropy", "nll_loss", "embedding")[0]:
        # Indices and labels are meant to differ from what they go with.
        return [(name, tensor) for name, tensor in in_loss if _is_floating(tensor)]
    direct = in_loss if "target" in tensors else failure.operands()
    operands = [(name, tensor) for name, tensor in direct if _must_agree(tensor, aspect)]
    node = failure.operation or failure.place.node
    if node is None or len({_of(tensor, aspect) for _, tensor in operands}) > 1:
        return operands
    # An operand that was computed in the line is gone, so look at every tensor that the expression names.
    named = tensors_among(values_in([node], failure.scope)).items()
    operands = [(f"`{name}`", tensor) for name, tensor in named if _must_agree(tensor, aspect)]
    return [(name, tensor) for name, tensor in operands if aspect == "device" or _is_floating(tensor)]


def _are_the_dtypes_at_fault(failure: Failure, dtypes: list[str]) -> bool:
    """Many operations take two dtypes, so the message has to name both."""
    names = (rf"\b(?:{dtype}|{_CPP_NAMES.get(dtype, dtype)})(?:Tensor)?\b" for dtype in dtypes)
    return all(re.search(name, failure.message, re.IGNORECASE) for name in names)


def _reason(failure: Failure, name: str, odd: torch.Tensor, wanted: str, aspect: Aspect) -> str:
    """Say why `odd` differs, where that can be seen, and what to do."""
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
    """Return the statement in a module that made `odd` with `torch.zeros` or the like, without `aspect=`."""
    frame = failure.frame
    if frame is None or not any(frame in call.frames for call in failure.calls):
        return None
    for name, tensor in tensors_among(frame.locals).items():
        binding = last_binding(place_of(frame).scope, name, frame.line) if tensor is odd else None
        calls = [node for node in ast.walk(binding) if isinstance(node, ast.Call)] if binding else []
        is_made = any(_FACTORY.match(ast.unparse(call)) for call in calls)
        has_keyword = any(keyword.arg == aspect for call in calls for keyword in call.keywords)
        is_converted = any(called_name(call) in ("to", "cpu", "cuda", *_CASTS) for call in calls)
        if is_made and not has_keyword and not is_converted:
            return binding
    return None


def _usual(failure: Failure, aspect: Aspect, besides: nn.Module | None = None) -> str | None:
    """Return the device or dtype of most of the outermost module's weights."""
    if not failure.calls:
        return None
    excluded = set(map(id, _weights(besides, aspect))) if besides is not None else set()
    weights = (each for each in _weights(failure.calls[0].module, aspect) if id(each) not in excluded)
    counts = Counter(_of(each, aspect) for each in weights)
    return counts.most_common(1)[0][0] if counts else None


def _weights(module: nn.Module, aspect: Aspect) -> Iterator[torch.Tensor]:
    tensors = islice(weights_in(module), _MOST_WEIGHTS)
    return (tensor for tensor in tensors if aspect == "device" or _is_floating(tensor))


def _must_agree(tensor: torch.Tensor, aspect: Aspect) -> bool:
    """Return False for a scalar on the CPU, which goes with any device, and a mask, with any dtype."""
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
    if aspect == "device":
        return f"Move {name} with `.to({value!r})`."
    return f"Convert {name} with `.to(torch.{value})`."


def discarded_conversion(failure: Failure, tensor: torch.Tensor, aspect: Aspect) -> str | None:
    """Return advice if a line above the failure, such as `images.to(device)`, throws its result away."""
    # The tensor at fault may have been computed from the model's input.
    inputs = tensors_among(failure.calls[0].arguments).values() if failure.calls else ()
    suspects = [tensor, *(each for each in inputs if _of(each, aspect) == _of(tensor, aspect))]
    for frame, place in failure.places(users_only=True):
        scope = scope_of(frame)
        for call, owner in _unused_method_calls(place.scope, frame.line):
            value = peek(owner, scope)
            is_suspect = is_tensor(value) and any(shares_memory(value, each) for each in suspects)
            if is_suspect and _converted_by(call, scope) == aspect:
                return (
                    f"{quoted(call)} (line {call.lineno}) returns a new tensor, which is thrown away. "
                    f"Assign it: `{ast.unparse(owner)} = {ast.unparse(call)}`."
                )
    return None


def _unused_method_calls(block: ast.AST | None, before: int) -> Iterator[tuple[ast.Call, ast.expr]]:
    """Yield each method call above line `before` whose result is unused, with the object it is called on."""
    for statement in statements_of(block):
        if isinstance(statement, ast.Expr) and statement.lineno < before:
            for call in getattr(statement.value, "elts", [statement.value]):
                if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
                    yield call, call.func.value


def _converted_by(call: ast.Call, scope: Mapping[str, object]) -> Aspect | None:
    if called_name(call) in _CASTS or any(is_a(peek(each, scope), torch.dtype) for each in call.args):
        return "dtype"
    return "device" if called_name(call) in ("to", "cuda", "cpu") else None


def to_numpy(failure: Failure) -> Iterator[str]:
    """Name the tensor that NumPy cannot read, as when plotting losses that still have their graph."""
    # NumPy calls `Tensor.__array__`. Where the user called `.numpy()`, torch's own message says enough.
    refused = failure.frames[-1].receiver if failure.frames else None
    if not _NUMPY_REFUSED.search(failure.message) or not is_tensor(refused):
        return
    info = describe_tensor(refused)
    state = "a graph attached" if info.requires_grad else f"data on {info.device}"
    for frame, place in failure.places(users_only=True)[:1]:
        for name, value in values_in(place.expressions, scope_of(frame)).items():
            if not any(shares_memory(each, refused) for each in tensors_among({name: value}).values()):
                continue
            if is_tensor(value):
                yield f"`{name}` has {state}, so NumPy cannot read it. Use `{name}.detach().cpu()`."
            else:
                method = "`.detach().cpu()`" if info.shape else "`.item()`"
                advice = f"Store the {method} of each."
                yield f"`{name}` holds tensors with {state}, which NumPy cannot read. {advice}"
            return

"""Diagnoses for one of torch's own layers that was given an input it cannot take."""

import math
import re
from collections.abc import Callable, Iterator
from types import FunctionType, SimpleNamespace
from typing import TypeAlias

import numpy
from torch import Tensor, nn

from torchdebug._introspect.module_paths import class_name, module_at
from torchdebug._introspect.peek import attribute, is_a
from torchdebug._torch_private.graph import shape_before_view
from torchdebug._torch_private.module_calls import is_module
from torchdebug._util.describe import describe_tensor, is_tensor
from torchdebug._util.text import counted
from torchdebug.errors.failure import Failure, shape_of, squeezed
from torchdebug.errors.graph import last_layer_before, node_of
from torchdebug.errors.module_stack import ModuleCall
from torchdebug.errors.provenance import source_of_input
from torchdebug.errors.variables import tensors_among

_Settings: TypeAlias = SimpleNamespace
"""The attributes of a layer, and its class's name as `kind`."""
Complaint: TypeAlias = tuple[str, str] | None
"""What a check returns for a wrong input: words for what the layer got, and a hint or nothing."""

_ADVISES_A_TRANSPOSE = re.compile("(transpose|permute) it")
_FLATTENS = re.compile(r"\(Flatten\)|flatten\((\w+, )?1\)|(size\(0\)|shape\[0\]), -1\)")
_TOO_SMALL_TO_POOL = re.compile(
    r"Output size is too small|Invalid computed output size|smaller than kernel size"
)
_TOO_SMALL_TO_CONVOLVE = "Kernel size can't be greater than actual input size"


def wrong_shape(failure: Failure) -> Iterator[str]:
    """Compare the shape of the input with the settings of the layer."""
    call = failure.layer
    if call is None or not is_tensor(tensor := call.first_argument):
        return
    shape = shape_of(tensor)
    known = [entry for entry in _LAYERS if is_a(call.module, *entry[0])]
    if not known or not shape or -1 in shape:
        return
    _, settings, check = known[0]
    layer = SimpleNamespace(**vars(call.module) | {"kind": class_name(call.module)})
    shown = ", ".join(f"{name}={getattr(layer, name)}" for name in settings)
    subject = f"{failure.name_of(call)} is {layer.kind}({shown})"
    if stale := _stale_setting(call.module, layer):
        yield f"{subject}, but {stale}. Changing one does not change the other: make a new layer."
    elif complaint := check(layer, shape):
        got, hint = complaint
        source = source_of_input(failure)
        if _ADVISES_A_TRANSPOSE.search(hint) and _follows_a_like_layer(failure, call.module, tensor):
            hint = ""
        if not hint and is_a(call.module, nn.Linear) and _is_flattened(tensor, source):
            advice = f"set in_features={shape[1]}, or resize the input"
            hint = f" That is the size of one flattened sample: {advice}."
        yield f"{subject} but got {got}{source}.{hint}"
    elif other := _other_argument(call, layer, shape):
        yield f"{subject}, so {other}."


def _stale_setting(module: nn.Module, layer: _Settings) -> str | None:
    """Say so if a setting disagrees with the weight, as after `conv.in_channels = 1`."""
    tensor = attribute(module, "weight")
    weight = shape_of(tensor) if is_tensor(tensor) else []
    if len(weight) < 2 or type(module).__module__.partition(".")[0] != "torch":  # Others may pack theirs.
        return None
    if is_a(module, nn.Linear) and weight[1] != layer.in_features:
        return f"its weight {weight} takes {weight[1]} features"
    if is_a(module, *_CONVOLUTIONS):
        taken = weight[0] if layer.transposed else weight[1] * layer.groups
        return f"its weight {weight} takes {taken} channels" if taken != layer.in_channels else None
    return None


def _follows_a_like_layer(failure: Failure, module: nn.Module, tensor: Tensor) -> bool:
    """Return whether the layer before keeps its features in the same dimension, so no transpose is due."""
    before = last_layer_before(tensor, failure.variables)
    previous = module_at(before.model, before.path) if before else None
    return any(is_a(module, *kinds) and is_a(previous, *kinds) for kinds in (_FEATURES_LAST, _CHANNELS_FIRST))


def _is_flattened(tensor: Tensor, source: str) -> bool:
    """Return whether each row of `tensor` is one whole sample of a batch that had more dimensions."""
    shape = shape_of(tensor)
    node = node_of(tensor)
    before = shape_before_view(node) if node else None
    if len(shape) != 2:
        return False
    if before:
        return len(before) > 2 and before[0] == shape[0]
    return bool(_FLATTENS.search(source))


def _linear(layer: _Settings, shape: list[int]) -> Complaint:
    if shape[-1] == layer.in_features:
        return None
    rest = math.prod(shape[1:])
    hint = ""
    if rest == layer.in_features:
        hint = f" Flattening {shape} from dimension 1 would give {rest}."
    elif len(shape) == 1 and shape[0] % layer.in_features == 0:
        hint = " If the batch was flattened too, keep it apart with `.flatten(1)`."
    elif layer.in_features in shape[1:-1]:
        hint = f" Linear works on the last dimension of {shape}; transpose it."
    return f"{shape[-1]} features", hint


def _channels(wanted: int, shape: list[int], dimension: int) -> Complaint:
    if shape[dimension] == wanted:
        return None
    hint = ""
    if shape[-1] == wanted and shape[-2] != wanted:
        hint = f" The last dimension of {shape} has {wanted}, but channels come first; permute it."
    return counted(shape[dimension], "channel"), hint


def _convolution(layer: _Settings, shape: list[int]) -> Complaint:
    space = len(layer.kernel_size)
    if len(shape) not in (space + 1, space + 2):
        hint = f" It takes {space + 2}: batch, channels and {space} of space."
        return f"{len(shape)} dimensions, {shape},", hint
    if complaint := _channels(layer.in_channels, shape, len(shape) - space - 1):
        got, hint = complaint
        if len(shape) == space + 1 and not hint:
            hint = f" {shape} is read as one sample: is the channel dimension missing?"
        return got, hint
    if layer.transposed or isinstance(layer.padding, str):
        return None
    sizes = zip(shape[-space:], layer.padding, layer.kernel_size, layer.dilation, strict=True)
    if any(size + 2 * padding < (kernel - 1) * dilation + 1 for size, padding, kernel, dilation in sizes):
        hint = f" That is less than its kernel, {list(layer.kernel_size)}."
        return f"a size of only {shape[-space:]}", hint
    return None


def _batch_norm(layer: _Settings, shape: list[int]) -> Complaint:
    ranks = {"1d": (2, 3), "2d": (4,), "3d": (5,)}.get(layer.kind[-2:], (len(shape),))
    if len(shape) not in ranks or len(shape) < 2:
        return f"{len(shape)} dimensions, {shape},", f" It takes {' or '.join(map(str, ranks))}."
    if layer.training and shape[1] == layer.num_features and {shape[0], *shape[2:]} == {1}:
        return "a batch of one", " Training needs two or more; drop_last=True drops a short last batch."
    return _channels(layer.num_features, shape, 1)


def _group_norm(layer: _Settings, shape: list[int]) -> Complaint:
    return _channels(layer.num_channels, shape, 1) if len(shape) > 1 else None


def _layer_norm(layer: _Settings, shape: list[int]) -> Complaint:
    wanted = list(layer.normalized_shape)
    if shape[-len(wanted) :] == wanted:
        return None
    hint = ""
    if len(wanted) == 1 and wanted[0] in shape[1:-1]:
        hint = f" It works on the last dimension, and {wanted[0]} is an earlier one; transpose it."
    return f"the shape {shape}", hint


def _recurrent(layer: _Settings, shape: list[int]) -> Complaint:
    return None if shape[-1] == layer.input_size else (f"{shape[-1]} features", "")


def _attention(layer: _Settings, shape: list[int]) -> Complaint:
    return None if shape[-1] == layer.embed_dim else (f"{shape[-1]} features", "")


def _other_argument(call: ModuleCall, layer: _Settings, shape: list[int]) -> str | None:
    """Describe a hidden state, a key, a value or a mask whose shape does not go with the input."""
    tensors = {name: shape_of(tensor) for name, tensor in tensors_among(call.arguments).items()}
    if is_a(call.module, nn.RNNCellBase):
        return _cell_state(tensors, [*shape[:-1], layer.hidden_size])
    if is_a(call.module, nn.MultiheadAttention):
        for name, setting in (("key", "kdim"), ("value", "vdim")):
            features = getattr(layer, setting)
            given = tensors.get(name)
            if given and given[-1] != features:
                return f"`{name}` must have {features} features, but it has {given[-1]} (see {setting})"
    if len(shape) != 3 or not is_a(call.module, nn.RNNBase, nn.MultiheadAttention):
        return None
    batch = shape[0] if layer.batch_first else shape[1]
    length = shape[1] if layer.batch_first else shape[0]
    allowed: dict[str, list[list[int]]] = {}
    if is_a(call.module, nn.RNNBase):
        directions = 2 if layer.bidirectional else 1
        cell = [layer.num_layers * directions, batch, layer.hidden_size]
        state = [*cell[:2], layer.proj_size or layer.hidden_size]
        allowed = {"hx": [state], "hx[0]": [state], "hx[1]": [cell]}
    elif len(tensors.get("key", [])) == 3:
        keys = tensors["key"][1 if layer.batch_first else 0]
        masks = [[length, keys], [batch * layer.num_heads, length, keys]]
        allowed = {"attn_mask": masks, "key_padding_mask": [[batch, keys]]}
    for name, shapes in allowed.items():
        if name in tensors and tensors[name] not in shapes:
            reading = f"it reads {shape} as {batch} sequences of length {length}"
            wanted = " or ".join(map(str, shapes))
            hint = _about_the_batch(name, tensors[name], shapes[0], shape, layer)
            return f"{reading}, and `{name}` must be {wanted}, but it is {tensors[name]}{hint}"
    return None


def _cell_state(tensors: dict[str, list[int]], wanted: list[int]) -> str | None:
    for name in ("hx", "hx[0]", "hx[1]"):
        if name in tensors and tensors[name] != wanted:
            return f"`{name}` must be {wanted}, but it is {tensors[name]}"
    return None


def _about_the_batch(
    name: str, given: list[int], wanted: list[int], shape: list[int], layer: _Settings
) -> str:
    """Return advice for a mask or a state that was made for another batch size than the layer sees."""
    batch, length = shape[:2]  # As they would be with batch_first.
    is_state = name.startswith("hx") and len(given) == 3 and given[::2] == wanted[::2]
    if is_state and (layer.batch_first or given[1] != batch):
        reason = ", and a last batch is often shorter" if given[1] > wanted[1] else ""
        return f". The state is for a batch of {given[1]}{reason}: size the state from the input"
    mask = [batch, length] if name == "key_padding_mask" else [length, length]
    if layer.batch_first or not (is_state or given == mask):
        return ""
    return (
        f". If the input is {batch} sequences of length {length}, build the layer with "
        f"batch_first=True: changing only `{name}` would mix up the samples"
    )


def small_image(failure: Failure) -> Iterator[str]:
    """Explain an image or a signal that has shrunk to less than a pooling window or a kernel."""
    given = failure.layer.first_argument if failure.layer else None
    if given is None:
        given = next((tensor for _, tensor in failure.operands(by_shape=True)), None)
    shape = shape_of(given) if is_tensor(given) else None
    if _TOO_SMALL_TO_POOL.search(failure.message):
        name = failure.name_of(failure.layer) if failure.layer else "The pooling"
        yield f"{name} got {shape or 'an input'}, which is smaller than its window."
    elif _TOO_SMALL_TO_CONVOLVE in failure.message:
        yield from wrong_shape(failure)
    else:
        return
    first = failure.calls[0].first_argument if failure.calls else None
    start = shape_of(first) if is_tensor(first) else []
    if len(start) > 2 and sorted(squeezed(start)) != sorted(squeezed(shape or [])):
        yield (
            f"The model's input was {start}, and earlier layers have shrunk it. "
            "Use larger inputs, or less pooling and stride."
        )


def not_a_tensor(failure: Failure) -> Iterator[str]:
    """Explain a layer that was given something else where it takes a tensor."""
    call = failure.layer
    if call is None or not isinstance(failure.error, TypeError | AttributeError):
        return
    given = call.first_argument
    kind = type(given).__name__
    if not call.arguments or is_tensor(given) or kind not in failure.message:
        return
    source = source_of_input(failure)
    hint = ""
    if is_a(given, numpy.ndarray):
        hint = " Convert it with torch.from_numpy."
    elif type(given) is tuple and given and is_tensor(given[0]):
        hint = " If that is an output together with a state or weights, pass on its `[0]`."
    elif type(given).__module__.startswith("PIL."):
        hint = " Convert it with `transforms.ToTensor()`."
    elif is_module(given):
        hint = f" `{kind}(x)` builds a layer and does not apply it: make the layer first, then call it."
    elif given is None and source:
        hint = " Is a `return` missing?"
    article = "an" if kind[0] in "aeiouAEIOU" or kind == "ndarray" else "a"
    what = "None" if given is None else f"{article} {kind}"
    yield f"{failure.name_of(call)} takes a tensor, but got {what}{source}.{hint}"


def settings_and_input(failure: Failure) -> Iterator[str]:
    """State the failing layer's settings and its input."""
    call = failure.layer
    if call is None or not is_tensor(call.first_argument):
        return
    extra_repr = attribute(call.module, "extra_repr")
    # Only one of torch's own layers is trusted to describe itself.
    is_torchs = type(call.module).__module__.startswith("torch.nn.modules.")
    if is_torchs and type(extra_repr) is FunctionType and (settings := extra_repr(call.module)):
        given = f"{describe_tensor(call.first_argument)}{source_of_input(failure)}"
        yield f"{failure.name_of(call)} is {class_name(call.module)}({settings}), and got {given}."


_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_CHANNELS_FIRST = (*_CONVOLUTIONS, *_BATCH_NORMS, nn.GroupNorm)
_FEATURES_LAST = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.RNNBase)
# The classes, the settings to quote, and the check of the input's shape.
_LAYERS: list[tuple[tuple[type, ...], tuple[str, ...], Callable[[_Settings, list[int]], Complaint]]] = [
    ((nn.Linear,), ("in_features", "out_features"), _linear),
    (_CONVOLUTIONS, ("in_channels", "out_channels"), _convolution),
    (_BATCH_NORMS, ("num_features",), _batch_norm),
    ((nn.GroupNorm,), ("num_groups", "num_channels"), _group_norm),
    ((nn.LayerNorm, nn.RMSNorm), ("normalized_shape",), _layer_norm),
    ((nn.RNNBase,), ("input_size", "hidden_size", "num_layers", "batch_first"), _recurrent),
    ((nn.RNNCellBase,), ("input_size", "hidden_size"), _recurrent),
    ((nn.MultiheadAttention,), ("embed_dim", "num_heads", "batch_first"), _attention),
]

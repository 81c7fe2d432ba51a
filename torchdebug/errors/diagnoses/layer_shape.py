"""One of torch's layers was given a shape that it was not built for."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from torch import Tensor, nn

from torchdebug._introspect.module_paths import class_name, module_at
from torchdebug._introspect.peek import attribute, is_a
from torchdebug._torch_private.graph import shape_before_view
from torchdebug._util.describe import is_tensor
from torchdebug.errors.failure import Failure, shape_of
from torchdebug.errors.module_stack import ModuleCall
from torchdebug.errors.nodes import last_layer_before, node_of
from torchdebug.errors.provenance import source_of_input
from torchdebug.errors.variables import tensors_among

Complaint: TypeAlias = tuple[str, str] | None
"""What the layer got, and a guess at the cure."""

_LAYOUT = re.compile("(transpose|permute) it")


class _Settings:
    """A layer's stored attributes."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return attribute(self._module, name)


def diagnose(failure: Failure) -> Iterator[str]:
    call = failure.layer
    tensor = call.first_argument if call else None
    if call is None or not is_tensor(tensor) or not (shape := shape_of(tensor)) or -1 in shape:
        return
    layer = _Settings(call.module)
    for kinds, settings, check in _LAYERS:
        if is_a(call.module, *kinds):
            shown = ", ".join(f"{name}={getattr(layer, name)}" for name in settings)
            subject = f"{failure.name_of(call)} is {class_name(call.module)}({shown})"
            if stale := _stale_setting(call.module, layer):
                yield f"{subject}, but {stale}. Changing one does not change the other: make a new layer."
            elif complaint := check(layer, shape, class_name(call.module)):
                got, hint = complaint
                hint = (
                    ""
                    if _LAYOUT.search(hint) and _follows_a_like_layer(failure, call.module, tensor)
                    else hint
                )
                source = source_of_input(failure)
                if not hint and is_a(call.module, nn.Linear) and _is_flattened(tensor, source):
                    hint = (
                        " That is the size of one flattened sample: "
                        f"set in_features={shape[1]}, or resize the input."
                    )
                yield f"{subject} but got {got}{source}.{hint}"
            elif other := _other_argument(call, layer, shape):
                yield f"{subject}, so {other}."
            return


def _stale_setting(module: nn.Module, layer: _Settings) -> str | None:
    """After `conv.in_channels = 1`, or after a weight was replaced, the setting no longer counts."""
    weight = shape_of(layer.weight) if is_tensor(layer.weight) else []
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
    """Whether each row of `tensor` is one whole sample of a batch that had more dimensions."""
    node = node_of(tensor)
    shape = shape_of(tensor)
    if before := shape_before_view(node) if node else None:
        return len(shape) == 2 < len(before) and before[0] == shape[0]
    return len(shape) == 2 and bool(
        re.search(r"\(Flatten\)|flatten\((\w+, )?1\)|(size\(0\)|shape\[0\]), -1\)", source)
    )


def _linear(layer: _Settings, shape: list[int], kind: str) -> Complaint:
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
    is_last = shape[-1] == wanted != shape[-2] and dimension != len(shape) - 1
    hint = f" The last dimension of {shape} has {wanted}, but channels come first; permute it." * is_last
    return f"{shape[dimension]} channel{'s' * (shape[dimension] != 1)}", hint


def _convolution(layer: _Settings, shape: list[int], kind: str) -> Complaint:
    space = len(layer.kernel_size)
    if len(shape) not in (space + 1, space + 2):
        return (
            f"{len(shape)} dimensions, {shape},",
            f" It takes {space + 2}: batch, channels and {space} of space.",
        )
    if complaint := _channels(layer.in_channels, shape, len(shape) - space - 1):
        is_unbatched = len(shape) == space + 1 and not complaint[1]
        question = f" {shape} is read as one sample: is the channel dimension missing?"
        return complaint[0], question if is_unbatched else complaint[1]
    if layer.transposed or isinstance(layer.padding, str):
        return None
    sizes = zip(shape[-space:], layer.padding, layer.kernel_size, layer.dilation, strict=True)
    if any(size + 2 * padding < (kernel - 1) * dilation + 1 for size, padding, kernel, dilation in sizes):
        return (
            f"a size of only {shape[-space:]}",
            f" That is less than its kernel, {list(layer.kernel_size)}.",
        )
    return None


def _batch_norm(layer: _Settings, shape: list[int], kind: str) -> Complaint:
    ranks = {"1d": (2, 3), "2d": (4,), "3d": (5,)}.get(kind[-2:], (len(shape),))
    if len(shape) not in ranks or len(shape) < 2:
        return f"{len(shape)} dimensions, {shape},", f" It takes {' or '.join(map(str, ranks))}."
    if layer.training and shape[1] == layer.num_features and {shape[0], *shape[2:]} == {1}:
        return "a batch of one", " Training needs two or more; drop_last=True drops a short last batch."
    return _channels(layer.num_features, shape, 1)


def _group_norm(layer: _Settings, shape: list[int], kind: str) -> Complaint:
    return _channels(layer.num_channels, shape, 1) if len(shape) > 1 else None


def _layer_norm(layer: _Settings, shape: list[int], kind: str) -> Complaint:
    wanted = list(layer.normalized_shape)
    if shape[-len(wanted) :] == wanted:
        return None
    is_elsewhere = len(wanted) == 1 and wanted[0] in shape[1:-1]
    hint = f" It works on the last dimension, and {wanted[0]} is an earlier one; transpose it." * is_elsewhere
    return f"the shape {shape}", hint


def _recurrent(layer: _Settings, shape: list[int], kind: str) -> Complaint:
    return None if shape[-1] == layer.input_size else (f"{shape[-1]} features", "")


def _attention(layer: _Settings, shape: list[int], kind: str) -> Complaint:
    return None if shape[-1] == layer.embed_dim else (f"{shape[-1]} features", "")


def _other_argument(call: ModuleCall, layer: _Settings, shape: list[int]) -> str | None:
    """A hidden state or a mask that does not go with the input."""
    tensors = {name: shape_of(tensor) for name, tensor in tensors_among(call.arguments).items()}
    allowed: dict[str, list[list[int]]] = {}
    reading = ""
    if is_a(call.module, nn.RNNCellBase):
        allowed = {name: [[*shape[:-1], layer.hidden_size]] for name in ("hx", "hx[0]", "hx[1]")}
    elif len(shape) == 3 and is_a(call.module, nn.RNNBase, nn.MultiheadAttention):
        batch, length = shape[:2] if layer.batch_first else shape[1::-1]
        reading = f"it reads {shape} as {batch} sequences of length {length}, and "
        if is_a(call.module, nn.RNNBase):
            cell = [layer.num_layers * (1 + layer.bidirectional), batch, layer.hidden_size]
            state = [*cell[:2], layer.proj_size or layer.hidden_size]
            allowed = {"hx": [state], "hx[0]": [state], "hx[1]": [cell]}
        elif len(key := tensors.get("key", [])) == 3:
            keys = key[1 if layer.batch_first else 0]
            masks = [[length, keys], [batch * layer.num_heads, length, keys]]
            allowed = {"attn_mask": masks, "key_padding_mask": [[batch, keys]]}
            for name, setting in (("key", "kdim"), ("value", "vdim")):
                if (size := tensors.get(name, key)[-1]) != (wanted := getattr(layer, setting)):
                    return f"`{name}` must have {wanted} features, but it has {size} (see {setting})"
    for name, shapes in allowed.items():
        if name in tensors and tensors[name] not in shapes:
            wanted = " or ".join(map(str, shapes))
            hint = _about_the_batch(name, tensors[name], shapes[0], shape, layer) if reading else ""
            return f"{reading}`{name}` must be {wanted}, but it is {tensors[name]}{hint}"
    return None


def _about_the_batch(
    name: str, given: list[int], wanted: list[int], shape: list[int], layer: _Settings
) -> str:
    """Advice for a mask or a state that was made for another batch size than the layer sees."""
    if name.startswith("hx") and len(given) == 3 and given[::2] == wanted[::2]:
        if layer.batch_first or given[1] != shape[0]:
            reason = ", and a last batch is often shorter" * (given[1] > wanted[1])
            return f". The state is for a batch of {given[1]}{reason}: size the state from the input"
    elif layer.batch_first or given != (shape[:2] if name == "key_padding_mask" else shape[1:2] * 2):
        return ""
    return (
        f". If the input is {shape[0]} sequences of length {shape[1]}, build the layer with "
        f"batch_first=True: changing only `{name}` would mix up the samples"
    )


_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_CHANNELS_FIRST = (*_CONVOLUTIONS, *_BATCH_NORMS, nn.GroupNorm)
_FEATURES_LAST = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.RNNBase)
_LAYERS: list[tuple[tuple[type, ...], tuple[str, ...], Callable[[_Settings, list[int], str], Complaint]]] = [
    ((nn.Linear,), ("in_features", "out_features"), _linear),
    (_CONVOLUTIONS, ("in_channels", "out_channels"), _convolution),
    (_BATCH_NORMS, ("num_features",), _batch_norm),
    ((nn.GroupNorm,), ("num_groups", "num_channels"), _group_norm),
    ((nn.LayerNorm, nn.RMSNorm), ("normalized_shape",), _layer_norm),
    ((nn.RNNBase,), ("input_size", "hidden_size", "num_layers", "batch_first"), _recurrent),
    ((nn.RNNCellBase,), ("input_size", "hidden_size"), _recurrent),
    ((nn.MultiheadAttention,), ("embed_dim", "num_heads", "batch_first"), _attention),
]

"""Diagnoses for the `target_modules` of a PEFT adapter."""

import re
from collections import Counter
from collections.abc import Iterator

from torch import nn

from torchdebug._introspect.module_paths import class_name, modules_in
from torchdebug._introspect.peek import attribute, is_a
from torchdebug._torch_private.module_calls import is_module
from torchdebug._util.text import listed
from torchdebug.errors.failure import Failure

_NO_TARGET = re.compile(r"not found in the base model|specify `target_modules`")
_UNSUPPORTED = re.compile(r"Target module (\w+)\(.* is not supported", re.DOTALL)
_HEADS = ("lm_head", "embed_out", "score", "classifier")
_MOST_NAMES = 12


def diagnose(failure: Failure) -> Iterator[str]:
    frame = failure.inside("peft", "inject_adapter")
    model = frame.locals.get("model") if frame else None
    if frame is None or not is_module(model):
        return
    names = _linear_names(model)
    targets = attribute(frame.locals.get("peft_config"), "target_modules")
    if unsupported := _UNSUPPORTED.match(failure.message):
        yield f"`target_modules` matches a {unsupported[1]}, but the adapter goes on single layers."
    elif not _NO_TARGET.search(failure.message):
        return
    elif type(targets) is str and targets in names:
        yield f"A string in `target_modules` must match a layer's whole path. Write a list: [{targets!r}]."
        return
    elif is_a(targets, set) and not targets.isdisjoint(names):
        return  # Another option, such as `layers_to_transform`, has left them out.
    if names:
        shown = listed([repr(name) for name in names], _MOST_NAMES)
        yield f"For `target_modules`, the linear layers of this {class_name(model)} are called {shown}."


def _linear_names(model: nn.Module) -> list[str]:
    """Return what `target_modules` can call each kind of linear layer, the most frequent first."""
    names: Counter[str] = Counter()
    for path, module in modules_in(model):
        parts = [part for part in path.removesuffix(".base_layer").split(".") if part]
        is_linear = is_a(module, nn.Linear) or class_name(module) == "Conv1D"
        if is_linear and parts and parts[-1] not in _HEADS and ".lora_" not in path:
            names[".".join(parts[-2:]) if parts[-1].isdecimal() else parts[-1]] += 1
    return [name for name, _ in names.most_common()]

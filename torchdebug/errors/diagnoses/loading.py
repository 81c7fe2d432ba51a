"""Diagnoses for a checkpoint that `torch.load` refuses, or from which Lightning cannot build the model."""

import re
import sys
from collections.abc import Iterator

from torch import nn

from torchdebug._introspect.frames import frames_of
from torchdebug._introspect.peek import attribute, entries, is_a
from torchdebug._torch_private.frames import keys_being_loaded
from torchdebug._util.text import listed
from torchdebug.errors.diagnoses import state_dict
from torchdebug.errors.failure import Failure

_REFUSED = re.compile(r"Weights only load failed.*GLOBAL (\S+) was not an allowed global", re.DOTALL)
_MISSING = re.compile(r"__init__\(\) missing \d+ required [\w-]+ arguments?: (.*)")
_LIGHTNING = ("lightning", "pytorch_lightning")
_SAVE_THEM = "For later checkpoints, call `self.save_hyperparameters()` in `__init__`."


def weights_only(failure: Failure) -> Iterator[str]:
    """Name the entry of a checkpoint that is neither a tensor nor plain data."""
    refused = _REFUSED.search(failure.message)
    if refused is None:
        return
    what, instead = _kind_of(refused[1])
    # torch raises a second error, and hides the one that has the unpickler's frame.
    frames = frames_of(getattr(failure.error.__context__, "__traceback__", None))
    keys = next(filter(None, (keys_being_loaded(frame.live) for frame in frames)), [])
    holder = "The file"
    if keys:
        holder = f"The entry `{keys[-1]}`"
    if len(keys) > 1:
        holder += f", under `{keys[0]}`,"
    yield f"{holder} holds {what}, and with weights_only=True torch.load reads only tensors and plain data."
    caller = failure.frame.library if failure.frame else None
    if caller is None or caller in _LIGHTNING:
        how = (
            "load it with torch.load(path, weights_only=False)"
            if caller is None
            else "pass weights_only=False"
        )
        yield f"If you trust the file, {how}, which can run code from it. When saving, store {instead}."


def _kind_of(name: str) -> tuple[str, str]:
    """Return what the pickled global `name` stands for, and what to save in its place."""
    home, _, last = name.rpartition(".")
    if home.startswith("numpy") and last == "scalar":
        return "a NumPy number", "its `.item()`"
    if home.startswith("numpy") and last == "_reconstruct":
        return "a NumPy array", "it as a tensor or a list"
    kind = attribute(sys.modules.get(home), last)
    if is_a(kind, type) and issubclass(kind, nn.Module):
        return f"a whole {last}", "its `.state_dict()`"
    if name == "argparse.Namespace":
        return "an argparse.Namespace", "its `vars()`"
    return f"a Python object ({name})", "only tensors, numbers, strings, lists and dicts"


def lightning_arguments(failure: Failure) -> Iterator[str]:
    """Explain `load_from_checkpoint` when the checkpoint lacks the arguments of the model's `__init__`."""
    frames = (frame for frame in failure.frames if frame.library in _LIGHTNING)
    frame = next((frame for frame in frames if frame.code.co_name == "_load_state"), None)
    if frame is None:
        return
    kind = frame.locals.get("cls")
    checkpoint = dict(entries(frame.locals.get("checkpoint")))
    has_some = bool(checkpoint.get(attribute(kind, "CHECKPOINT_HYPER_PARAMS_KEY")))
    missing = _MISSING.search(failure.message)
    if missing and frame is failure.frames[-1]:
        names = re.findall(r"'(\w+)'", missing[1])
        lacking = listed([f"`{name}`" for name in names])
        keywords = ", ".join(f"{name}=..." for name in names)
        yield (
            f"The checkpoint does not record {lacking}, which `__init__` needs. "
            f"Give the values that it was trained with: `load_from_checkpoint(path, {keywords})`."
        )
        if not has_some:
            yield _SAVE_THEM
    elif "size mismatch" in failure.message and not has_some:
        yield from state_dict.diagnose(failure)
        yield (
            "The checkpoint does not record the arguments of `__init__`, so pass any that set a size to "
            f"`load_from_checkpoint`. {_SAVE_THEM}"
        )

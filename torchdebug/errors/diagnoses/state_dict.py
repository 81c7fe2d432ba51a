"""Saved weights that `load_state_dict` refuses."""

import re
from collections.abc import Iterator

from torchdebug._introspect.peek import entries
from torchdebug._text import counted, listed
from torchdebug.errors.failure import Failure

_RESIZED = re.compile(
    r"size mismatch for (\S+): copying a param with shape torch.Size\((.*?)\) .* is torch.Size\((.*?)\)"
)
_WRAPPERS = {"module.": "DataParallel or DistributedDataParallel", "_orig_mod.": "torch.compile"}


def diagnose(failure: Failure) -> Iterator[str]:
    frame = failure.inside("torch.nn.modules.module", "load_state_dict")
    if frame is None:
        return
    given = frame.locals.get("state_dict")
    if "to be dict-like" in failure.message:
        if hasattr(type(given), "state_dict"):
            yield "That is a whole model, not its weights. Pass its `.state_dict()`."
        elif type(given) is str or hasattr(type(given), "__fspath__"):
            yield "That is the name of a file. Pass `torch.load(path)`."
        return
    missing, unexpected = _keys("Missing", failure.message), _keys("Unexpected", failure.message)
    if missing and unexpected and (cause := _nested(given, missing) or _prefixed(missing, unexpected)):
        yield f"{cause} strict=False would hide the error and leave these weights unloaded."
        return
    if missing:
        yield f"The checkpoint has no weights for {_layers(missing)}."
    if unexpected:
        yield f"The model has no place for the checkpoint's {_layers(unexpected)}."
    if resized := _RESIZED.findall(failure.message):
        yield _other_sizes(resized)


def _keys(kind: str, message: str) -> list[str]:
    line = re.search(rf"{kind} key\(s\) in state_dict: (.*)", message)
    return re.findall(r'"(.*?)"', line[1]) if line else []


def _layers(keys: list[str]) -> str:
    return listed([f"`{layer}`" for layer in dict.fromkeys(key.rsplit(".", 1)[0] for key in keys)], 3)


def _nested(given: object, missing: list[str]) -> str | None:
    for name, part in entries(given):
        keys = [key for key, _ in entries(part) if type(key) is str]
        if any(key == missing[0] or key.endswith(f".{missing[0]}") for key in keys):
            return f"This is a whole checkpoint, and the weights are one entry of it: pass its `[{name!r}]`."
    return None


def _prefixed(missing: list[str], unexpected: list[str]) -> str | None:
    if prefix := _prefix(unexpected, missing):
        origin = f", which {_WRAPPERS[prefix]} adds" if prefix in _WRAPPERS else ""
        return (
            f"The saved keys have the prefix `{prefix}`{origin}, and the model's do not. "
            f"Load `{{k.removeprefix({prefix!r}): v for k, v in weights.items()}}`."
        )
    if prefix := _prefix(missing, unexpected):
        return (
            f"The model's keys have the prefix `{prefix}`, and the saved ones do not. "
            f"Load them into the model's `.{prefix[:-1]}`."
        )
    return None


def _prefix(longer: list[str], shorter: list[str]) -> str | None:
    """Return the prefix that turns nearly all the keys in `shorter` into keys in `longer`."""
    known = set(longer)
    for prefix in (key.removesuffix(shorter[0]) for key in longer if key.endswith(f".{shorter[0]}")):
        if sum(prefix + key in known for key in shorter) >= 0.8 * len(shorter):
            return prefix
    return None


def _other_sizes(resized: list[tuple[str, str, str]]) -> str:
    key, saved, own = resized[0]
    layers = {key.rsplit(".", 1)[0] for key, _, _ in resized}
    start = f"`{key}` is {saved} in the checkpoint but {own} in the model"
    if len(layers) > 1:
        return (
            f"{start}, and {counted(len(layers), 'layer')} differ in all. "
            "Build the model with the sizes that it was saved with."
        )
    return (
        f"{start}. Build `{layers.pop()}` with the saved size. "
        "To train it afresh instead, delete its keys from the checkpoint and pass strict=False."
    )

"""Saved weights that `load_state_dict` refuses."""

import re
from collections.abc import Iterator
from types import MethodType

from torchdebug._introspect.peek import entries
from torchdebug._util.text import counted, listed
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
        elif type(given) is MethodType:
            yield "That is the method itself. Write `.state_dict()` with parentheses, also when saving."
        elif type(given) is str or hasattr(type(given), "__fspath__"):
            yield "That is the name of a file. Pass `torch.load(path)`."
        return
    missing = _keys("Missing", failure.message)
    unexpected = _keys("Unexpected", failure.message)
    # If some keys do match, a layer was renamed, and the checkpoint as a whole is the right one.
    none_match = unexpected and {key for key, _ in entries(given)} <= set(unexpected)
    if missing and none_match and (cause := _nested(given, missing) or _prefixed(missing, unexpected)):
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
    """Explain a checkpoint that holds the weights under one of its keys."""
    names = [
        f"`[{name!r}]`"
        for name, part in entries(given)
        if any(type(key) is str and f".{key}".endswith(f".{missing[0]}") for key, _ in entries(part))
    ]
    if not names:
        return None
    return (
        f"This is a whole checkpoint, and the weights are one entry of it: pass its {' or '.join(names[:4])}."
    )


def _prefixed(missing: list[str], unexpected: list[str]) -> str | None:
    """Explain keys that differ from the model's only by a prefix."""
    saved = _prefixes(unexpected, missing)
    own = _prefixes(missing, unexpected)
    if len(saved) > 1:
        return (
            f"The checkpoint has the model's keys under {listed([f'`{each}`' for each in saved], 3)}. "
            "Take the keys of the part that you want, and remove their prefix."
        )
    if saved:
        prefix = saved[0]
        origin = f", which {_WRAPPERS[prefix]} adds" if prefix in _WRAPPERS else ""
        only = "" if all(key.startswith(prefix) for key in unexpected) else f" if k.startswith({prefix!r})"
        return (
            f"The saved keys have the prefix `{prefix}`{origin}, and the model's do not. "
            f"Load `{{k.removeprefix({prefix!r}): v for k, v in weights.items(){only}}}`."
        )
    if own:
        parts = " or ".join(f"`.{prefix[:-1]}`" for prefix in own[:4])
        return (
            f"The model's keys have a prefix, and the saved ones do not. Load them into the model's {parts}."
        )
    return None


def _prefixes(longer: list[str], shorter: list[str]) -> list[str]:
    """Return each prefix that turns nearly all the keys in `shorter` into keys in `longer`."""
    known = set(longer)
    candidates = (key.removesuffix(shorter[0]) for key in longer if key.endswith(f".{shorter[0]}"))
    return [each for each in candidates if sum(each + key in known for key in shorter) >= 0.8 * len(shorter)]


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

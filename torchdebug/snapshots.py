"""Reading the files that `--snapshot-dir` writes, and other checkpoints from `torch.save`."""

import copy
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchdebug._introspect.tensors import tensors_in
from torchdebug._util.exceptions import SnapshotError
from torchdebug._util.text import listed

__all__ = ["average", "epoch_from_filename", "load"]

VERSION = 1
# Users' own checkpoints have these keys too, so every version of ours starts with them in this order.
_OUR_KEYS = ("version", "model", "optimizer", "epoch", "step")

_NAMED_EPOCH = re.compile(r"(?<!\d)epoch[=_ .-]?(\d+)", re.IGNORECASE | re.ASCII)
_LAST_NUMBER = re.compile(r"(.+)\.(\d+)(?:\.(?:pt|pth|ckpt)(?:\.tar)?)?", re.IGNORECASE | re.ASCII)
_METRIC = re.compile(
    r"(?:(?<!\d)0|(?:=|loss|acc|accuracy|lr|auc|f1|ppl|score|map|iou|dice|bleu|wer)[_-]?\d+)$", re.IGNORECASE
)
_VERSION_NUMBER = re.compile(r"(?:v(?:er|ersion)?[_-]?\d+\.\d\d?|[a-z]\d\.\d)$", re.IGNORECASE)
_MOST_LINKS = 40
# Where a checkpoint has several of these, the first is the model.
_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net")
_DEEPEST = 8


def load(path: str | os.PathLike[str], *, mmap: bool = False) -> dict[str, Any]:
    """Read a snapshot, or any dict from `torch.save`, to the CPU, running no code from it.

    With `mmap`, tensors are read from the file only as they are used. The file must then stay as it is for
    as long as they live: saving over it kills the process.

    Raises `SnapshotError` if the file is damaged, holds more than tensors and plain data, or is too new.
    """
    path = Path(path).expanduser()
    with path.open("rb") as file:
        start = file.read(10)
    if start[4:] == b'\0\0\0\0{"':  # The length of a header in JSON, and its first characters.
        raise SnapshotError(f"{path} is a safetensors file; read it with safetensors.torch.load_file")
    try:
        # The format from before torch 1.6 is no zip file, and cannot be mapped.
        is_mapped = mmap and start[:2] == b"PK"
        with warnings.catch_warnings():
            # It says that torch goes on to load the file, which it does not.
            warnings.filterwarnings("ignore", ".*looks like a TorchScript archive")
            contents = torch.load(path, map_location="cpu", mmap=is_mapped, weights_only=True)
    except Exception as error:
        raise SnapshotError(f"{path} {_why_unreadable(str(error))}") from error
    if not isinstance(contents, dict):
        raise SnapshotError(f"{path} holds a {type(contents).__name__}, not a snapshot or a state dict")
    version = contents["version"] if tuple(contents)[: len(_OUR_KEYS)] == _OUR_KEYS else None
    if isinstance(version, int) and version > VERSION:
        raise SnapshotError(f"{path} has format version {version}; upgrade torchdebug to read it")
    return contents


def epoch_from_filename(path: str | os.PathLike[str]) -> int | None:
    """Return 42 for `model.042.pt`, `model.042` or `epoch=42-loss=0.25.ckpt`, or for a link to one.

    Return None where the name has no epoch, as in `model.pt`, `model_v1.2.pt` or `model_acc_0.93.pt`.
    """
    links = [Path(path).expanduser()]
    while links[-1].is_symlink() and len(links) < _MOST_LINKS:
        links.append(links[-1].parent / links[-1].readlink())
    for link in reversed(links):  # The name of the file itself counts before that of a link to it.
        if (epoch := _epoch_in(link.name)) is not None:
            return epoch
    return None


def average(paths: Iterable[str | os.PathLike[str] | Mapping[str, Any]]) -> dict[str, Any]:
    """Return the mean of several checkpoints' weights, as a state dict.

    Each file or dict is a state dict, or holds one under a key such as `model` or `state_dict`. What is not
    floating-point, such as a batch counter, is taken from the first. One file is open at a time.

    Raises `SnapshotError`, naming the keys, if the weights cannot be found or their keys or shapes differ.
    """
    if isinstance(paths, str | os.PathLike | Mapping):
        raise TypeError("average takes a list of snapshots; put this one in a list")
    means: dict[str, Any] = {}
    dtypes: dict[str, torch.dtype] = {}
    number = 0
    for number, source in enumerate(paths, 1):
        name = f"snapshot {number}" if isinstance(source, Mapping) else str(source)
        weights = _find_weights(source if isinstance(source, Mapping) else load(source, mmap=True), name)
        if number == 1:
            dtypes = {key: value.dtype for key, value in weights.items() if _is_averaged(value)}
            means = {key: _first_term(value) for key, value in weights.items()}
        else:
            _check_alike(means, weights, name)
            for key in dtypes:
                means[key] += weights[key].detach().to("cpu", means[key].dtype)
        del weights
    if not number:
        raise SnapshotError("there is nothing to average: give at least one snapshot")
    for key, dtype in dtypes.items():
        means[key] = means[key].div_(number).to(dtype)
    return means


def _why_unreadable(message: str) -> str:
    way_out = "if you trust it, use torch.load(path, weights_only=False), whose dicts average also takes"
    if found := re.search(r"(?:Unsupported|unsupported) (?:global: )?GLOBAL (\S+)", message):
        kind = "a whole model" if ".nn." in found[1] or found[1].startswith("__main__") else "a configuration"
        return f"holds Python objects ({found[1]}), such as {kind}; {way_out}"
    if "with TorchScript archives" in message:
        return "is a TorchScript file; if you trust it, use torch.jit.load(path).state_dict()"
    if "Unsupported operand 149" in message:  # The opcode that these protocols start with.
        return f"was saved with pickle protocol 4 or 5, which torch cannot load safely; {way_out}"
    return "is truncated or is not from torch.save; use an earlier snapshot"


def _epoch_in(name: str) -> int | None:
    if named := _NAMED_EPOCH.search(name):
        return int(named[1])
    if (match := _LAST_NUMBER.fullmatch(name)) is None:
        return None
    stem, digits = match.groups()
    if _VERSION_NUMBER.search(f"{stem}.{digits}"):  # `model_v1.2` or `llama3.1`
        return None
    if stem[-1].isdigit() and not re.fullmatch(r"model-\d+", stem):
        # The digits may be decimals. They are not in `resnet18.42`, nor, being padded, in `run_2.007`.
        stands_alone = re.search(r"(?<![a-zA-Z\d])\d+$", stem) is not None
        if _METRIC.search(stem) or (stands_alone and not re.fullmatch(r"0\d\d+", digits)):
            return None
    return int(digits)


def _find_weights(contents: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """Return the state dict in a checkpoint, which may be the checkpoint itself."""
    nested = {key: value for key, value in contents.items() if _holds_weights(key, value)}
    if not nested and any(isinstance(value, Tensor) for value in contents.values()):
        return contents
    for key in _USUAL_KEYS:
        if isinstance(nested.get(key), Mapping):
            return _find_weights(nested[key], name)
    # Under an unusual key, the weights are taken only if nothing else but an optimizer's state has any.
    candidates = [
        each for each in nested.values() if not (isinstance(each, Mapping) and "param_groups" in each)
    ]
    has_own_weights = any(_is_averaged(value) and value.dim() for value in contents.values())
    if len(candidates) == 1 and isinstance(candidates[0], Mapping) and not has_own_weights:
        return _find_weights(candidates[0], name)
    keys = listed([repr(key) for key in contents], most=12) or "none"
    raise SnapshotError(
        f"cannot tell where the weights are in {name}, whose keys are {keys}; "
        "pass the state dicts, as in average(load(path)[key] for path in paths)"
    )


def _holds_weights(key: object, value: object) -> bool:
    """Return whether `value` is a container of weights, and not an entry of a state dict."""
    is_entry = isinstance(value, Tensor) or str(key).endswith("_extra_state")
    return not is_entry and any(map(_is_averaged, tensors_in(value, _DEEPEST)))


def _is_averaged(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _first_term(value: Any) -> Any:
    """Return a copy of `value` on the CPU, to which the other checkpoints' values can be added."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)  # Its tensors may be mapped from the file.
    # A narrower type would lose the sum's low bits, or overflow.
    is_narrow = value.is_floating_point() and value.itemsize < torch.float32.itemsize
    return value.detach().to("cpu", torch.float32 if is_narrow else value.dtype, copy=True)


def _check_alike(first: Mapping[str, Any], other: Mapping[str, Any], name: str) -> None:
    problems = []
    if missing := [key for key in first if key not in other]:
        problems.append(f"it lacks {listed(missing)}")
    if extra := [key for key in other if key not in first]:
        problems.append(f"it adds {listed(extra)}")
    unlike = []
    for key in filter(other.__contains__, first):
        expected = list(getattr(first[key], "shape", ()))
        found = list(getattr(other[key], "shape", ()))
        if found != expected:
            unlike.append(f"{key} is {found}, not {expected}")
    if unlike:
        problems.append(listed(unlike))
    if problems:
        raise SnapshotError(f"{name} does not match the first snapshot: {'; '.join(problems)}")

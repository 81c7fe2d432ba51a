"""Snapshots on disk: writing one for each epoch, and reading them back."""

import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdebug._exceptions import OptionError, SnapshotError
from torchdebug._text import listed

VERSION = 1
KEPT = 3

_EPOCH = re.compile(r".+\.(\d+)(?:\.(?:pt|pth|ckpt))?", re.IGNORECASE | re.ASCII)
_MOST_LINKS = 40


class SnapshotWriter:
    """Writes `model.001.pt`, `model.002.pt`; beside another run's files, `model-2.001.pt`."""

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise OptionError(
                f"--snapshot-dir cannot write to {folder} ({error.strerror}); name another"
            ) from None
        self.folder = folder.resolve()
        self.written: list[Path] = []
        self._stem: str | None = None

    def write(
        self, models: Mapping[str, nn.Module], optimizers: Sequence[Optimizer], epoch: int, step: int
    ) -> None:
        prefixes = {name: f"{name}." if len(models) > 1 else "" for name in models}
        weights = {
            key: value
            for name, model in models.items()
            for key, value in model.state_dict(prefix=prefixes[name]).items()
        }
        states = [optimizer.state_dict() for optimizer in optimizers]
        optimizer = states[0] if len(states) == 1 else states
        contents = {
            "version": VERSION,
            "model": weights,
            "optimizer": optimizer,
            "epoch": epoch,
            "step": step,
        }
        partial = self.folder / f".partial-{os.getpid()}-{id(self):x}"
        try:
            with partial.open("wb") as file:
                torch.save(contents, file)
                file.flush()
                os.fsync(file.fileno())
            self.written.append(self._publish(partial, epoch))
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__ or error
            raise SnapshotError(
                f"the snapshot of epoch {epoch} could not be written to {self.folder} ({cause}). Earlier "
                "snapshots and the model in memory are intact; free some space or change --snapshot-dir."
            ) from None
        finally:
            partial.unlink(missing_ok=True)
        while len(self.written) > KEPT:
            self.written.pop(0).unlink(missing_ok=True)

    def _publish(self, partial: Path, epoch: int) -> Path:
        while True:
            self._stem = self._stem or self._unused_stem()
            path = self.folder / f"{self._stem}.{epoch:03}.pt"
            try:
                os.link(partial, path)  # Unlike a rename, this never replaces a file.
            except OSError:
                if os.path.lexists(path):
                    self._stem = None
                    continue
                partial.replace(path)  # A file system without hard links, such as Google Drive.
            return path

    def _unused_stem(self) -> str:
        taken = {path.name.partition(".")[0] for path in self.folder.iterdir()}
        return next(stem for n in count(1) if (stem := "model" if n == 1 else f"model-{n}") not in taken)


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a snapshot, or any file from `torch.save`: memory-mapped, to the CPU, running no code from it.

    Raises `SnapshotError` if the file is damaged, holds more than tensors and plain data, or is too new.
    """
    path = Path(path).expanduser()
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"  # The format from before torch 1.6 cannot be mapped.
    try:
        contents = torch.load(path, map_location="cpu", mmap=is_zip, weights_only=True)
    except Exception as error:
        if "Unsupported global" in str(error):
            advice = "holds Python objects; if you trust it, use torch.load(path, weights_only=False)"
        else:
            advice = "is truncated or is not from torch.save; use an earlier snapshot"
        raise SnapshotError(f"{path} {advice}") from error
    if not isinstance(contents, dict):
        raise SnapshotError(f"{path} holds a {type(contents).__name__}, not a snapshot or a state dict")
    version = contents.get("version") if contents.keys() >= {"model", "optimizer", "epoch", "step"} else None
    if isinstance(version, int) and version > VERSION:
        raise SnapshotError(f"{path} has format version {version}; upgrade torchdebug to read it")
    return contents


def epoch_from_filename(path: str | os.PathLike[str]) -> int | None:
    """42 for `model.042.pt` or `model.042`, or for a link to one. None where there is no number."""
    names = [current := Path(path).expanduser()]
    while current.is_symlink() and len(names) < _MOST_LINKS:
        names.append(current := current.parent / current.readlink())
    matches = (_EPOCH.fullmatch(each.name) for each in reversed(names))
    return next((int(match[1]) for match in matches if match), None)


def average(paths: Iterable[str | os.PathLike[str] | Mapping[str, Any]]) -> dict[str, Any]:
    """The mean of several snapshots' weights, as a state dict. Files and dicts may also be bare state dicts.

    What is not floating-point, such as a batch counter, is taken from the first. One file is open at a time.
    Raises `SnapshotError`, naming them, if keys or shapes differ.
    """
    if isinstance(paths, str | os.PathLike | Mapping):
        raise TypeError("average takes a list of snapshots; put this one in a list")
    means: dict[str, Any] = {}
    dtypes: dict[str, torch.dtype] = {}
    number = 0
    for number, source in enumerate(paths, 1):
        contents = source if isinstance(source, Mapping) else load(source)
        weights = contents["model"] if isinstance(contents.get("model"), Mapping) else contents
        if number == 1:
            dtypes = {key: value.dtype for key, value in weights.items() if _is_averaged(value)}
            means = {key: _start(value) for key, value in weights.items()}
        else:
            _check_alike(means, weights, f"snapshot {number}" if isinstance(source, Mapping) else str(source))
            for key in dtypes:
                means[key] += weights[key].detach().cpu()
        del contents, weights
    if not number:
        raise SnapshotError("there is nothing to average: give at least one snapshot")
    for key, dtype in dtypes.items():
        means[key] = means[key].div_(number).to(dtype)
    return means


def _is_averaged(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _start(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    # Half precision would lose the sum's low bits, or overflow.
    dtype = torch.promote_types(value.dtype, torch.float32) if _is_averaged(value) else value.dtype
    return value.detach().to("cpu", dtype, copy=True)


def _check_alike(first: Mapping[str, Any], other: Mapping[str, Any], name: str) -> None:
    problems = []
    if missing := [key for key in first if key not in other]:
        problems.append(f"it lacks {listed(missing)}")
    if extra := [key for key in other if key not in first]:
        problems.append(f"it adds {listed(extra)}")
    shapes = {
        key: [list(getattr(each[key], "shape", ())) for each in (other, first)]
        for key in first
        if key in other
    }
    if unlike := [f"{key} is {its}, not {ours}" for key, (its, ours) in shapes.items() if its != ours]:
        problems.append(listed(unlike))
    if problems:
        raise SnapshotError(f"{name} does not match the first snapshot: {'; '.join(problems)}")

"""Writing a snapshot of the weights and optimizer state after each epoch, for `--snapshot-dir`."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, count
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from torchdebug._util.exceptions import OptionError, SnapshotError
from torchdebug.snapshots import VERSION
from torchdebug.training.events import Observer
from torchdebug.training.state import RunState

KEPT = 3


class EpochSnapshots(Observer):
    """Writes a snapshot after each epoch, and at the end of a run that did not fail. Only rank 0 writes."""

    def __init__(self, folder: Path, state: RunState, rank: Callable[[], int | None]) -> None:
        self._writer = SnapshotWriter(folder)
        self._state = state
        self._rank = rank
        self._written_at = 0

    def epoch_ended(self, number: int) -> None:
        models = self._state.models
        step = self._state.steps.count
        if not self._rank() and step != self._written_at:
            self._written_at = step
            self._writer.write(models.trained(), models.optimizers(), number, step)
            self._state.log.note(f"The latest snapshot is {self._writer.written[-1]}.", topic="snapshot")

    def run_ended(self, error: BaseException | None) -> None:
        if error is None:
            self.epoch_ended(self._state.epochs.count + 1)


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
        weights = {}
        for name, model in models.items():
            weights.update(model.state_dict(prefix=f"{name}." if len(models) > 1 else ""))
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
        """Give the finished file its name, without replacing one that another run has written."""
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
        stems = chain(["model"], (f"model-{number}" for number in count(2)))
        return next(stem for stem in stems if stem not in taken)

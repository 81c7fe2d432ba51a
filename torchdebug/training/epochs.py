"""What happens between epochs and at a run's ends: cache resets, and snapshots on disk."""

import time
from typing import TYPE_CHECKING

from torchdebug.training.snapshot_writer import SnapshotWriter

if TYPE_CHECKING:
    from torchdebug.training.engine import Run

# A reset takes a tenth of a second or more. After the first few, short epochs share one.
_RESETS_ALWAYS = 10
_RESET_SHARE = 0.05


class Epochs:
    def __init__(self, run: "Run") -> None:
        self.count = 0
        self.writer = SnapshotWriter(folder) if (folder := run.options.folder) else None
        self._run = run
        self._reset_at: int | None = None
        self._written_at = 0

    def reset(self) -> None:
        run = self._run
        is_repeat = self._reset_at == run.steps.count and run.monitor.reset_count
        if run.options.reset != "never" and not is_repeat:
            self._reset_at = run.steps.count
            run.monitor.reset(run.steps.count)

    def end(self) -> None:
        run, monitor = self._run, self._run.monitor
        self.count += 1
        self._write(self.count)
        allowance = _RESET_SHARE * (time.perf_counter() - run.started)
        if self.count <= _RESETS_ALWAYS or monitor.seconds_resetting <= allowance:
            self.reset()
        elif run.options.reset == "epoch":
            run.record.note(
                "Epochs were short, so caches were reset after only some; --reset N sets an interval."
            )

    def end_run(self, *, is_whole: bool) -> None:
        if is_whole:
            self._write(self.count + 1)
        else:
            self._reset_at = None
        self.reset()

    def _write(self, epoch: int) -> None:
        run = self._run
        if self.writer is not None and not run.ranks.rank and run.steps.count != self._written_at:
            self._written_at = run.steps.count
            self.writer.write(run.models.trained(), run.optimizers(), epoch, run.steps.count)
            run.record.note(f"The latest snapshot is {self.writer.written[-1]}.", topic="snapshot")

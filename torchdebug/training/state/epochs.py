"""Counting epochs, and resetting caches between them.

A full collection takes a tenth of a second or more. To keep resets within 5% of the run, a short epoch
collects only recent garbage unless memory has grown, and after ten epochs short ones share a reset. `--reset
N` is always obeyed.
"""

from torchdebug.memory.reset import fewer_full_collections
from torchdebug.reports.run import StepRecord
from torchdebug.reports.timeline import EVALUATION
from torchdebug.training.events import Actor, Around, Subscribers
from torchdebug.training.options import Options
from torchdebug.training.state.decisions import DecisionLog
from torchdebug.training.state.monitor import Monitor
from torchdebug.training.state.steps import Steps

_RESETS_ALWAYS = 10
_RESET_SHARE = 0.05


class Epochs(Actor):
    """Owns the count of epochs, and carries out `--reset`."""

    def __init__(
        self,
        options: Options,
        steps: Steps,
        monitor: Monitor,
        log: DecisionLog,
        subscribers: Subscribers,
    ) -> None:
        self.count = 0
        self._interval = options.reset
        self._steps = steps
        self._monitor = monitor
        self._log = log
        self._subscribers = subscribers
        self._reset_at: int | None = None

    def around_run(self) -> Around:
        return fewer_full_collections()

    def end(self) -> None:
        self._steps.end_if_complete()
        self.count += 1
        for each in self._subscribers:
            each.epoch_ended(self.count)
        if self.count <= _RESETS_ALWAYS or self._has_time():
            self.reset_caches()
        elif self._interval == "epoch":
            self._log.note(
                "Epochs were short, so caches were reset after only some; --reset N sets an interval."
            )

    def reset_caches(self) -> None:
        """Reset the caches, unless `--reset` is never or no step has ended since the last reset."""
        step = self._steps.count
        is_repeat = self._reset_at == step and self._monitor.reset_count > 0
        if self._interval == "never" or is_repeat:
            return
        self._reset_at = step
        may_be_quick = self._interval == "epoch" and step > 0
        self._monitor.reset(step, is_quick=may_be_quick and not self._has_time())
        if step > 0:
            for each in self._subscribers:
                each.cache_reset()

    def device_selected(self, *, has_changed: bool) -> None:
        # Step 1's lasting tensors would settle in the large blocks that an evaluation left, and pin them.
        if self._steps.phase == EVALUATION:
            self._reset_at = None
        if has_changed or self._steps.phase == EVALUATION:
            self.reset_caches()

    def step_ended(self, record: StepRecord) -> None:
        if isinstance(self._interval, int) and record.step % self._interval == 0:
            self.reset_caches()

    def run_ended(self, error: BaseException | None) -> None:
        if error is not None:
            self._reset_at = None
        self.reset_caches()

    def _has_time(self) -> bool:
        """Return whether resets have taken less than their share of the run so far."""
        return self._monitor.seconds_resetting <= _RESET_SHARE * self._steps.seconds

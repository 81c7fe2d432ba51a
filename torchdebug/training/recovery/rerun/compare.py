"""`--compare`: forward and backward of the first step in each checkpoint mode, each taken back afterwards."""

import time
from collections.abc import Callable
from functools import partial

from torchdebug.reports.run import Trial
from torchdebug.training.recovery.rerun.execution import UnitExecution
from torchdebug.training.recovery.rerun.recovery import release

# The attempt before these, in the run's own mode, warms up. `fit` takes two steps to settle on a plan.
_MODES = ("off", "fit", "fit", "fit", "all")


class Comparison:
    """Restarts the first step after its backward, once for each mode, and records peak and time."""

    def __init__(self, *, is_wanted: bool) -> None:
        self.trials: dict[str, Trial] = {}
        self._pending = list(_MODES) if is_wanted else []
        self._mode: str | None = None
        self._own_mode: str | None = None
        self._started = 0.0

    @property
    def is_measuring(self) -> bool:
        return self._mode is not None

    def after_backward(self, execution: UnitExecution) -> None:
        if not self._pending and self._mode is None:
            return
        self._own_mode = self._own_mode or execution.checkpointing.mode
        if self._mode is not None:
            peak = execution.state.monitor.meter.read().peak
            self.trials[self._mode] = Trial(self._mode, peak, _now(execution) - self._started)
        if reason := _why_not_repeatable(execution):
            # Every mode gives the same bits, so this attempt can stand as the real one.
            execution.state.log.note(f"--compare could not take the first step back: {reason}.")
            self._pending = []
            self._mode = None
            execution.checkpointing.mode = self._own_mode
            return
        execution.restart(partial(self._start_next_trial, execution, []))

    def on_failure(self, execution: UnitExecution, error: BaseException) -> Callable[[], None] | None:
        """Record that this mode ran out of memory, and return what prepares the next. None if none can."""
        if self._mode is None or execution.why_not_restorable(error):
            return None
        self.trials[self._mode] = Trial(self._mode, None, None)
        return partial(self._start_next_trial, execution, [error])

    def _start_next_trial(self, execution: UnitExecution, failed: list[BaseException]) -> None:
        while failed:
            release(failed.pop())
        execution.rewind()
        execution.state.monitor.meter.release_cache()
        self._mode = self._pending.pop(0) if self._pending else None
        checkpointing = execution.checkpointing
        checkpointing.mode = self._mode or self._own_mode or checkpointing.mode
        checkpointing.spared = 0
        self._started = _now(execution)


def _now(execution: UnitExecution) -> float:
    execution.state.monitor.synchronize()
    return time.perf_counter()


def _why_not_repeatable(execution: UnitExecution) -> str | None:
    if execution.ranks.rank is not None:
        return "the run has several ranks"
    return "the batch had to be split" if execution.split else execution.why_not_restorable()

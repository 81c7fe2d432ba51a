"""`--compare`: forward and backward of the first step in each checkpoint mode, each taken back afterwards."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from torchdebug.reports.run import Trial
from torchdebug.training.recovery import release

if TYPE_CHECKING:
    from torchdebug.training.turn import Turn

# The attempt before these, in the run's own mode, warms up. A plan takes two steps to settle.
_MODES = ("off", "fit", "fit", "fit", "all")


class Comparison:
    def __init__(self, *, is_wanted: bool) -> None:
        self.trials: dict[str, Trial] = {}
        self._pending = list(_MODES) if is_wanted else []
        self._mode: str | None = None
        self._own_mode: str | None = None
        self._started = 0.0

    def after_backward(self, turn: "Turn") -> None:
        if not self._pending and self._mode is None:
            return
        run = turn.run
        self._own_mode = self._own_mode or run.scopes.mode
        if self._mode is not None:
            self.trials[self._mode] = Trial(
                self._mode, run.monitor.meter.read().peak, _now(turn) - self._started
            )
        if obstacle := _obstacle(turn):
            # Every mode gives the same bits, so this attempt can stand as the real one.
            run.record.note(f"--compare could not take the first step back: {obstacle}.")
            self._pending, self._mode, run.scopes.mode = [], None, self._own_mode
            return
        turn.cut_short(partial(self._next, turn, []))

    def on_failure(self, turn: "Turn", error: BaseException) -> Callable[[], None] | None:
        if self._mode is None or turn.obstacle(error):
            return None
        self.trials[self._mode] = Trial(self._mode, None, None)
        return partial(self._next, turn, [error])

    def _next(self, turn: "Turn", failed: list[BaseException]) -> None:
        run = turn.run
        while failed:
            release(failed.pop())
        turn.rewind()
        run.monitor.meter.release_cache()
        self._mode = self._pending.pop(0) if self._pending else None
        run.scopes.mode, run.scopes.spared = self._mode or self._own_mode or run.scopes.mode, 0
        self._started = _now(turn)


def _now(turn: "Turn") -> float:
    turn.run.monitor.synchronize()
    return time.perf_counter()


def _obstacle(turn: "Turn") -> str | None:
    if turn.run.ranks.rank is not None:
        return "the run has several ranks"
    return "the batch had to be split" if turn.split else turn.obstacle()

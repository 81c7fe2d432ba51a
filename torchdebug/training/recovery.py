"""Deciding what to do about running out of memory: the conditions, and the ladder of remedies."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from torchdebug._oom import chain, is_sticky, out_of_memory
from torchdebug._sizes import format_size
from torchdebug._text import counted
from torchdebug.errors.module_stack import failing_module
from torchdebug.reports.decision import Condition, Decision
from torchdebug.training.ladder import Ladder
from torchdebug.training.least import LeastLimit, fixed_needs

if TYPE_CHECKING:
    from torchdebug.training.engine import Run
    from torchdebug.training.turn import Turn

GIVE_UP = "give up, and raise the original error"


def describe_failure(run: "Run", error: BaseException, *conditions: Condition) -> Decision:
    """A decision to give up, for `dataclasses.replace` to make a better one of."""
    memory, monitor = out_of_memory(error), run.monitor
    assert memory is not None
    monitor.measure()
    reading = monitor.meter.read()
    return Decision(
        step=run.steps.count + 1,
        phase=run.steps.phase,
        module=failing_module(error),
        wanted=memory.wanted,
        in_use=reading.allocated,
        capacity=monitor.limit or monitor.meter.capacity(),
        conditions=conditions,
        action=GIVE_UP,
        certain=memory.certain,
    )


class Recovery:
    """The failures of one turn."""

    def __init__(self, turn: "Turn") -> None:
        self.turn, self.run = turn, turn.run
        self.ladder = Ladder(turn)
        self._tries = 0
        self._first: BaseException | None = None
        self._open: Decision | None = None
        self._furthest = turn.mark.steps
        self._least: LeastLimit | None = None

    def on_failure(self, error: BaseException) -> Callable[[], None] | None:
        """What to do once the handler has been left; None lets the error through."""
        if self._least is not None:
            return self._least.finish
        self._close("out of memory again")
        self._first = self._first or error
        decision = describe_failure(self.run, error, *self._conditions(error))
        if all(condition.holds for condition in decision.conditions):
            self._tries += 1
            return partial(self._retry, decision, [error])
        self.run.decide(replace(decision, conditions=(*decision.conditions, *self.ladder.missing_rungs())))
        if self._first is not error:
            # The last attempt's frames are the ones that are alive for a post-mortem.
            self._first.__traceback__ = error.__traceback__
        if LeastLimit.is_wanted(self.turn, error):
            self._least = LeastLimit(self.turn, self._raise)
            return self._least.start
        return None if self._first is error else self._raise

    def on_success(self) -> None:
        if self._least is not None:
            self._least.finish()
        history = [
            record.peak or 0 for record in self.run.steps.history[-1:] if record.step > self.turn.mark.steps
        ]
        self._close(f"succeeded, peak {format_size(max([self.run.monitor.meter.read().peak, *history]))}")

    def after_backward(self) -> None:
        if self._least is not None:
            self._least.after_backward()

    def abandon(self, reason: str) -> Callable[[], None]:
        self._close(f"abandoned, as {reason}")
        return self._raise

    def _conditions(self, error: BaseException) -> list[Condition]:
        turn, run, retries = self.turn, self.run, self.run.options.retries
        if self._tries < retries:
            conditions = [Condition(True, f"attempt {self._tries + 1} of {retries}")]
        else:
            spent = (
                f"{counted(retries, 'attempt')} made; --retries allows more" if retries else "--retries is 0"
            )
            conditions = [Condition(False, "an attempt is left", spent)]
        if any(map(is_sticky, chain(error))) or not run.is_device_usable():
            return [*conditions, Condition(False, "the device is still usable", "restart the process")]
        conditions += [Condition(True, "the device is still usable"), self._restorable(error)]
        needs, room = fixed_needs(turn), run.monitor.limit or run.monitor.meter.capacity()
        if needs > room:
            reason = f"they take {format_size(needs)}; use a smaller model, LoRA or a leaner optimizer"
            return [*conditions, Condition(False, "the weights, gradients and optimizer state fit", reason)]
        has_progressed, self._furthest = (
            run.steps.count > self._furthest,
            max(self._furthest, run.steps.count),
        )
        if has_progressed or not self.ladder.has_rung() or turn.updates:
            reason = "progress was made" if has_progressed else "another remedy is left"
            could_differ = has_progressed or self.ladder.has_rung()
            conditions.append(
                Condition(could_differ, "a retry could go differently", reason if could_differ else "")
            )
        return conditions

    def _restorable(self, error: BaseException) -> Condition:
        turn = self.turn
        if not (turn.is_unit or turn.has_snapshot):
            return Condition(False, "the state can be restored", "it happened outside the training step")
        obstacle = turn.obstacle(error)
        if obstacle and self.run.guard.under_way is not None:
            obstacle = "the optimizer's update is half applied; --snapshot step keeps a copy to go back to"
        if turn.is_epoch and (turn.has_snapshot or turn.updates) and not (obstacle and turn.has_snapshot):
            return Condition(not obstacle, "a snapshot of the epoch's start exists", obstacle or "")
        how = "from the snapshot" if turn.updates else "no update was applied"
        return Condition(not obstacle, "the state can be restored", obstacle or how)

    def _retry(self, decision: Decision, failed: list[BaseException]) -> None:
        release(failed.pop())
        is_epoch = self.turn.is_epoch
        self.turn.rewind()
        reset = self.run.monitor.reset(decision.step, first=self.run.release_tracebacks)
        condition, remedy = self.ladder.climb(
            decision, reset, is_last=self._tries == self.run.options.retries
        )
        action = f"retry {'the epoch ' * is_epoch}{remedy}"
        self._open = replace(
            decision, conditions=(*decision.conditions, condition), action=action, retried=True
        )
        self.run.decide(self._open)
        self.run.monitor.meter.reset_peak()
        self.turn.start_split()

    def _close(self, outcome: str) -> None:
        if self._open is not None:
            self.run.decide(replace(self._open, outcome=outcome), replacing=self._open)
            self._open = None

    def _raise(self) -> NoReturn:
        assert self._first is not None
        self.run.failed = self._first, self.turn
        raise self._first


def release(error: BaseException) -> None:
    """Let go of the failed attempt's frames, and so of its tensors."""
    handled = [] if (outer := sys.exception()) is None else list(chain(outer))
    for link in list(chain(error)):
        if link not in handled:
            link.__traceback__ = None

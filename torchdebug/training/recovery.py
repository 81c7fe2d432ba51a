"""Deciding what to do about running out of memory: the conditions for a retry, and the retry itself."""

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

_RESTORABLE = "the state can be restored"


def describe_failure(run: "Run", error: BaseException, *conditions: Condition) -> Decision:
    """A decision to give up, for `dataclasses.replace` to make a better one of."""
    memory, monitor = out_of_memory(error), run.monitor
    assert memory is not None
    monitor.measure()
    return Decision(
        step=run.steps.count + 1,
        phase=run.steps.phase,
        module=failing_module(error),
        wanted=memory.wanted,
        in_use=monitor.allocated(),
        capacity=monitor.ceiling(),
        conditions=conditions,
        action="give up, and raise the original error",
        certain=memory.certain,
        rank=run.ranks.rank,
    )


class Recovery:
    """The failures of one turn. Its handlers return what to do once the `except` block has been left."""

    def __init__(self, turn: "Turn") -> None:
        self.turn, self.run = turn, turn.run
        self.ladder = Ladder(turn)
        self._tries = 0
        self._first: BaseException | None = None
        self._open: list[Decision] = []
        self._furthest = turn.mark.steps
        self._least: LeastLimit | None = None

    def on_failure(self, error: BaseException) -> Callable[[], None] | None:
        """None lets the error through."""
        if self._least is not None:
            return self._least.finish
        self._close("out of memory again")
        self._first = self._first or error
        conditions = self._conditions(error)
        if self.run.ranks.rank is not None and all(condition.holds for condition in conditions):
            reason = self.run.ranks.obstacle(self.run.steps.count + 1) or self.run.ranks.agree_to_retry()
            conditions.append(Condition(not reason, "every rank can roll back", reason or ""))
        decision = describe_failure(self.run, error, *conditions)
        if all(condition.holds for condition in conditions):
            self._tries += 1
            return partial(self._retry, decision, [error])
        self.run.record.decide(replace(decision, conditions=(*conditions, *self.ladder.missing_rungs())))
        # The last attempt's frames are the ones that are alive for a post-mortem.
        self._first.__traceback__ = error.__traceback__
        if LeastLimit.is_wanted(self.turn, error):
            self._least = LeastLimit(self.turn, self._raise)
            return self._least.start
        return None if self._first is error else self._raise

    def on_peer_failure(self, unwinding: BaseException) -> Callable[[], None]:
        ranks = self.run.ranks
        self._close("out of memory again")
        if reason := self.turn.obstacle(unwinding) or ranks.obstacle(self.run.steps.count + 1):
            self._first = ranks.refuse_retry(reason)
        elif ranks.agree_to_retry():
            self._first = ranks.failure()
        else:
            return partial(self._retry, None, [unwinding])
        return self._raise

    def on_success(self) -> None:
        if self._least is not None:
            self._least.finish()
        steps = [record for record in self.run.steps.history if record.step > self.turn.mark.steps]
        peak = max([self.run.monitor.meter.read().peak, *(record.peak or 0 for record in steps)])
        self._close("succeeded", f", peak {format_size(peak)}")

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
        if any(map(is_sticky, chain(error))) or not run.monitor.is_device_usable():
            return [*conditions, Condition(False, "the device is still usable", "restart the process")]
        conditions += [Condition(True, "the device is still usable"), self._restorable(error)]
        if (needs := fixed_needs(turn)) > run.monitor.ceiling():
            reason = f"they take {format_size(needs)}; use a smaller model, LoRA or a leaner optimizer"
            return [*conditions, Condition(False, "the weights, gradients and optimizer state fit", reason)]
        has_progressed, self._furthest = (
            run.steps.count > self._furthest,
            max(self._furthest, run.steps.count),
        )
        has_rung = self.ladder.has_rung()
        if conditions[-1].holds and (turn.spans_steps or not has_rung):
            reason = "another remedy is left" if has_rung else "every remedy has been tried"
            reason = "progress was made" if has_progressed else reason
            conditions.append(Condition(has_progressed or has_rung, "a retry could go differently", reason))
        return conditions

    def _restorable(self, error: BaseException) -> Condition:
        turn = self.turn
        if not (turn.is_unit or turn.has_snapshot):
            return Condition(False, _RESTORABLE, "it happened outside the training step")
        if turn.spans_steps and self.run.ranks.rank is not None:
            return Condition(
                False, _RESTORABLE, "ranks retry single steps only, and an update has been applied"
            )
        obstacle = turn.obstacle(error)
        is_a_trainers = turn.site.closed_loop is not None and turn.site.closed_loop.is_a_trainers
        if turn.spans_steps and not (is_a_trainers or (obstacle and turn.has_snapshot)):
            return Condition(not obstacle, "a snapshot of the epoch's start exists", obstacle or "")
        if obstacle and self.run.guard.under_way is not None and not turn.has_snapshot:
            obstacle = "the optimizer's update is half applied; --snapshot step keeps a copy to go back to"
        how = "from the snapshot" if turn.updates else "no update was applied"
        return Condition(not obstacle, _RESTORABLE, obstacle or how)

    def _retry(self, decision: Decision | None, failed: list[BaseException]) -> None:
        """Without a decision, it was another rank that ran out of memory."""
        run, turn = self.run, self.turn
        release(failed.pop())
        what = "the epoch " if turn.spans_steps else "on all ranks " if run.ranks.rank is not None else ""
        turn.rewind()
        if decision is not None:
            reset = run.monitor.reset(decision.step, first=run.release_tracebacks)
            condition, remedy = self.ladder.climb(decision, reset, is_last=self._tries == run.options.retries)
            conditions = (*decision.conditions, condition)
            decision = replace(decision, conditions=conditions, action=f"retry {what}{remedy}", retried=True)
        self._open = run.ranks.share(decision)
        for each in self._open:
            run.record.decide(each)
        run.monitor.meter.reset_peak()
        turn.start_split()

    def _close(self, outcome: str, own_figures: str = "") -> None:
        while self._open:
            decision = self._open.pop(0)
            text = outcome + own_figures * (decision.rank == self.run.ranks.rank)
            self.run.record.decide(replace(decision, outcome=text), replacing=decision)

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

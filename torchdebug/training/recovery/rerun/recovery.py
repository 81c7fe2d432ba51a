"""Decides whether a unit that ran out of memory is retried, and carries the retry out."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NoReturn

from torchdebug._util.oom import chain, is_sticky, out_of_memory
from torchdebug._util.sizes import format_size
from torchdebug._util.text import counted
from torchdebug.errors.losses import THE_LOSS
from torchdebug.errors.module_stack import failed_in_loss, failing_module
from torchdebug.memory.meter import Meter, meters
from torchdebug.reports.decision import Condition, Decision
from torchdebug.training.options import USUAL_RETRIES
from torchdebug.training.recovery.rerun.closed_loop import is_in_trainer
from torchdebug.training.recovery.rerun.execution import UnitExecution
from torchdebug.training.recovery.rerun.min_limit import MinLimitProbe, fixed_needs
from torchdebug.training.recovery.rerun.remedies import Remedies, SplitBatch
from torchdebug.training.recovery.rerun.unit import UnitRole
from torchdebug.training.recovery.resume.mode import why_not_resumed
from torchdebug.training.recovery.resume.room import RESET_IS_ENOUGH
from torchdebug.training.state import RunState

RESTORABLE = "the state can be restored"


def describe_failure(
    state: RunState, rank: int | None, error: BaseException, *conditions: Condition
) -> Decision:
    """Return a decision to give up, for `dataclasses.replace` to make a better one of."""
    memory = out_of_memory(error)
    monitor = state.monitor
    meter = _meter_for(state, error)
    assert memory is not None
    monitor.measure()
    module = THE_LOSS if failed_in_loss(error) else failing_module(error)
    return Decision(
        step=state.steps.count + 1,
        phase=state.steps.phase,
        module=module,
        layer=state.models.name_at(module),
        wanted=memory.wanted,
        in_use=monitor.allocated(meter),
        capacity=monitor.ceiling(meter),
        conditions=(*(each for each in why_not_resumed(error) if not each.holds), *conditions),
        action="give up, and raise the original error",
        certain=memory.certain,
        rank=rank,
    )


class Recovery:
    """Handles the failures of one execution of a unit. It is retried if all of `_conditions` hold.

    The handlers return what to do once the `except` block has been left, or None to let the error through.
    """

    def __init__(self, execution: UnitExecution, host_room: Callable[[Meter], int]) -> None:
        self._execution = execution
        self._state = execution.state
        self._ranks = execution.ranks
        self._remedies = Remedies(execution)
        self._host_room = host_room
        self._reset: Condition | None = None
        self._later_action = ""
        self._tries = 0
        self._error: BaseException | None = None
        self._open: list[Decision] = []
        self._furthest = execution.mark.steps
        self._probe: MinLimitProbe | None = None

    def on_failure(self, error: BaseException) -> Callable[[], None] | None:
        if self._probe is not None:
            return self._probe.finish
        if self._open and self._may_split_further(error):
            return partial(self._split_further, [error])
        self._close("out of memory again")
        self._error, ranks = error, self._ranks
        conditions = self._conditions(error)
        obstacle = None if ranks.rank is None else ranks.obstacle(self._state.steps.count + 1)
        if obstacle or (ranks.rank is not None and all(condition.holds for condition in conditions)):
            reason = obstacle or ranks.agree_to_retry()
            conditions.append(Condition(not reason, "every rank can roll back", reason or ""))
        decision = describe_failure(self._state, ranks.rank, error, *conditions)
        if all(condition.holds for condition in conditions):
            self._tries += 1
            return partial(self._retry, decision, [error])
        ruled_out = [] if self._remedies.any_left() else self._remedies.obstacles()
        self._state.log.decide(replace(decision, conditions=(*decision.conditions, *ruled_out)))
        if MinLimitProbe.is_wanted(self._execution, error):
            self._probe = MinLimitProbe(self._execution, self._raise)
            return self._probe.start
        return None

    def on_peer_failure(self, unwinding: BaseException) -> Callable[[], None]:
        ranks = self._ranks
        step = self._state.steps.count + 1
        self._close("out of memory again")
        if reason := self._execution.why_not_restorable(unwinding) or ranks.obstacle(step):
            self._error = ranks.refuse_retry(reason)
        elif ranks.agree_to_retry():
            self._error = ranks.failure()
        else:
            return partial(self._retry, None, [unwinding])
        return self._raise

    def on_success(self) -> None:
        if self._probe is not None:
            self._probe.finish()
        steps = [
            record for record in self._state.steps.history.records if record.step > self._execution.mark.steps
        ]
        peak = max([self._state.monitor.meter.read().peak, *(record.peak or 0 for record in steps)])
        self._close("succeeded", f", peak {format_size(peak)}")

    def after_backward(self) -> None:
        if self._probe is not None:
            self._probe.after_backward()

    def abandon(self, reason: str) -> Callable[[], None]:
        self._close(f"abandoned, as {reason}")
        return self._raise

    def _conditions(self, error: BaseException) -> list[Condition]:
        state = self._state
        if state.options.retries is None and not self._execution.retries:
            return self._conditions_without_retries(error)
        retries = self._execution.retries
        if self._tries < retries:
            conditions = [Condition(True, f"attempt {self._tries + 1} of {retries}")]
        else:
            spent = (
                f"{counted(retries, 'attempt')} made; --retries allows more" if retries else "--retries is 0"
            )
            conditions = [Condition(False, "an attempt is left", spent)]
        conditions.append(self._usable(error))
        if not conditions[-1].holds:
            return conditions
        if retries:
            conditions.append(self._restorable(error))
        if too_large := self._weights_do_not_fit(error):
            return [*conditions, too_large]
        has_progressed = state.steps.count > self._furthest
        has_remedy = self._remedies.any_left()
        self._furthest = max(self._furthest, state.steps.count)
        if retries and conditions[-1].holds and (self._execution.spans_steps or not has_remedy):
            reason = "another remedy is left" if has_remedy else "every remedy has been tried"
            reason = "progress was made" if has_progressed else reason
            conditions.append(Condition(has_progressed or has_remedy, "a retry could go differently", reason))
        return conditions

    def _conditions_without_retries(self, error: BaseException) -> list[Condition]:
        """No retry was asked for, so one of these fails. It names the option that could have helped."""
        execution = self._execution
        usable = self._usable(error)
        if not usable.holds:
            return [usable]
        if too_large := self._weights_do_not_fit(error):
            return [usable, too_large]
        if execution.updates or not execution.is_step:
            return [usable, self._restorable(error)]
        if execution.unit.role is UnitRole.UNKNOWN and is_in_trainer(error):
            return [usable, Condition(False, RESTORABLE, "a trainer runs its own loop")]
        was_reset = any(each.statement == RESET_IS_ENOUGH for each in why_not_resumed(error))
        meter = _meter_for(self._state, error)
        is_oversized = (getattr(out_of_memory(error), "wanted", 0) or 0) > self._state.monitor.ceiling(meter)
        if (was_reset or is_oversized) and not self._remedies.usable():
            return [usable, *self._remedies.obstacles()]
        option = f"--retries {USUAL_RETRIES} would roll the step back and run it again"
        return [usable, Condition(False, "a retry was asked for", option)]

    def _usable(self, error: BaseException) -> Condition:
        is_broken = any(map(is_sticky, chain(error))) or not self._state.monitor.is_device_usable()
        return Condition(
            not is_broken, "the device is still usable", "restart the process" if is_broken else ""
        )

    def _weights_do_not_fit(self, error: BaseException) -> Condition | None:
        meter = _meter_for(self._state, error)
        needs = fixed_needs(self._state.models, meter.device)
        if needs <= self._state.monitor.ceiling(meter) + self._host_room(meter):
            return None
        reason = f"they take {format_size(needs)}; use a smaller model, LoRA or a leaner optimizer"
        return Condition(False, "the weights, gradients and optimizer state fit", reason)

    def _restorable(self, error: BaseException) -> Condition:
        execution = self._execution
        if not (execution.is_step or execution.has_snapshot):
            return Condition(False, RESTORABLE, "it happened outside the training step")
        if execution.spans_steps and self._ranks.rank is not None:
            return Condition(
                False, RESTORABLE, "ranks retry single steps only, and an update has been applied"
            )
        reason = execution.why_not_restorable(error)
        loop = execution.unit.closed_loop
        is_a_trainers = loop is not None and loop.is_a_trainers
        if execution.spans_steps and not (is_a_trainers or (reason and execution.has_snapshot)):
            return Condition(not reason, "a snapshot of the epoch's start exists", reason or "")
        if reason and self._state.steps.writing is not None and not execution.has_snapshot:
            reason = "the optimizer's update is half applied; --snapshot step keeps a copy to go back to"
        how = "from the snapshot" if execution.updates else "no update was applied"
        return Condition(not reason, RESTORABLE, reason or how)

    def _retry(self, decision: Decision | None, failed: list[BaseException]) -> None:
        """Without a decision, it was another rank that ran out of memory."""
        state = self._state
        execution = self._execution
        meter = _meter_for(self._state, failed[0])
        release(failed.pop())
        what = (
            "the epoch " if execution.spans_steps else "on all ranks " if self._ranks.rank is not None else ""
        )
        execution.rewind()
        if decision is not None:
            is_last = self._tries == execution.retries
            was_reset = any(each.statement == RESET_IS_ENOUGH for each in decision.conditions)
            reset, remedy = self._remedies.apply_next(decision, meter, was_reset=was_reset, is_last=is_last)
            # That a reset was enough is known only once the retry has succeeded.
            self._reset = reset if reset.holds else None
            conditions = (*decision.conditions, *([] if reset.holds or was_reset else [reset]))
            decision = replace(decision, conditions=conditions, action=f"retry {what}{remedy}", retried=True)
        self._open = self._ranks.share(decision)
        for each in self._open:
            state.log.decide(each)
        state.monitor.meter.reset_peak()
        execution.start_split()

    def _may_split_further(self, error: BaseException) -> bool:
        execution = self._execution
        if execution.split is None or SplitBatch(execution).why_not():
            return False
        return self._state.monitor.is_device_usable() and not execution.why_not_restorable(error)

    def _split_further(self, failed: list[BaseException]) -> None:
        """The search for the fewest parts that fit is one attempt, and one decision."""
        release(failed.pop())
        self._execution.rewind()
        self._later_action = f"retry {SplitBatch(self._execution).apply()}"
        self._execution.start_split()

    def _close(self, outcome: str, own_figures: str = "") -> None:
        while self._open:
            decision = self._open.pop(0)
            closed = replace(decision, outcome=outcome)
            if decision.rank == self._ranks.rank:
                reset = [replace(self._reset, holds=outcome == "succeeded")] if self._reset else []
                action = self._later_action or decision.action
                conditions = (*decision.conditions, *reset)
                closed = replace(
                    decision, conditions=conditions, action=action, outcome=outcome + own_figures
                )
            self._state.log.decide(closed, replacing=decision)
        self._later_action = ""

    def _raise(self) -> NoReturn:
        assert self._error is not None
        raise self._error


def release(error: BaseException) -> None:
    """Let go of the failed attempt's frames, and so of its tensors."""
    handled = [] if (outer := sys.exception()) is None else list(chain(outer))
    for link in list(chain(error)):
        if link not in handled:
            link.__traceback__ = None


def _meter_for(state: RunState, error: BaseException) -> Meter:
    named = getattr(out_of_memory(error), "device", None)
    monitor = state.monitor
    # Before the first step, the run may still be watching the CPU.
    others = meters() if monitor.meter.name == "cpu" and named != "cpu" else monitor.further
    return next((meter for meter in others if meter.name == named), monitor.meter)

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
from torchdebug.errors.module_stack import (
    calls_in,
    failed_in_loss,
    failing_module,
    module_at_fault,
    origin_of,
)
from torchdebug.memory.meter import Meter, meters
from torchdebug.memory.moved import moved_bytes
from torchdebug.reports.decision import Condition, Decision
from torchdebug.training.options import USUAL_RETRIES
from torchdebug.training.recovery.optimizer.memory import state_to_come
from torchdebug.training.recovery.rerun.execution import UnitExecution, is_in_trainer
from torchdebug.training.recovery.rerun.remedies import Remedies, SplitBatch
from torchdebug.training.recovery.resume.mode import why_not_resumed
from torchdebug.training.recovery.resume.room import RESET_IS_ENOUGH
from torchdebug.training.state import RunState
from torchdebug.training.state.models import Models, parameters_of

RESTORABLE = "the state can be restored"


def describe_failure(
    state: RunState, rank: int | None, error: BaseException, *conditions: Condition
) -> Decision:
    """Return a decision to give up, with the figures of the failure. A retry replaces its action."""
    memory = out_of_memory(error)
    monitor = state.monitor
    meter = _meter_for(state, error)
    assert memory is not None
    monitor.measure()
    path: str | None = THE_LOSS
    module = None
    if not failed_in_loss(error):
        path = failing_module(error)
        module = module_at_fault(calls_in(*origin_of(error)))
    usage = memory.usage
    return Decision(
        step=state.steps.count + 1,
        phase=state.steps.phase,
        module=path,
        layer=state.models.name_at(path, module),
        wanted=memory.wanted,
        in_use=usage.allocated if usage else monitor.allocated(meter),
        capacity=monitor.ceiling(meter),
        conditions=(*(each for each in why_not_resumed(error) if not each.holds), *conditions),
        action="give up, and raise the original error",
        certain=memory.certain,
        rank=rank,
        cached=usage.cached if usage else 0,
        outside=usage.outside if usage else 0,
    )


class Recovery:
    """Handles the failures of one execution of a unit. It is retried if all of `_conditions` hold.

    The handlers return what to do once the `except` block has been left, or None to let the error through.
    An error is passed on inside a list, so that popping it leaves no reference to its frames.
    """

    def __init__(self, execution: UnitExecution, host_room: Callable[[Meter], int]) -> None:
        self._execution = execution
        self._state = execution.state
        self._ranks = execution.ranks
        self._remedies = Remedies(execution)
        self._host_room = host_room
        self._tries = 0
        self._furthest_step = execution.mark.steps
        self._error: BaseException | None = None
        self._open_decisions: list[Decision] = []
        """Decisions to retry, of this rank and others, whose outcome is not known yet."""
        self._untested_reset: Condition | None = None
        """That a cache reset is enough is known only once the retry has succeeded."""
        self._final_action = ""

    def on_failure(self, error: BaseException) -> Callable[[], None] | None:
        if self._open_decisions and self._may_split_further(error):
            return partial(self._split_further, [error])
        self._close("out of memory again")
        self._error = error
        ranks = self._ranks
        conditions = self._conditions(error)
        if ranks.rank is not None:
            obstacle = ranks.obstacle(self._state.steps.count + 1)
            if obstacle or all(condition.holds for condition in conditions):
                reason = obstacle or ranks.agree_to_retry()
                conditions.append(Condition(not reason, "every rank can roll back", reason or ""))
        decision = describe_failure(self._state, ranks.rank, error, *conditions)
        if all(condition.holds for condition in conditions):
            self._tries += 1
            return partial(self._retry, decision, [error])
        ruled_out = [] if self._remedies.any_left() else self._remedies.obstacles()
        self._state.log.decide(replace(decision, conditions=(*decision.conditions, *ruled_out)))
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
        steps = [
            record for record in self._state.steps.history.records if record.step > self._execution.mark.steps
        ]
        peak = max([self._state.monitor.meter.read().peak, *(record.peak or 0 for record in steps)])
        self._close("succeeded", f", peak {format_size(peak)}")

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
            made = f"{counted(retries, 'attempt')} made; --retries allows more"
            spent = made if retries else "--retries is 0"
            conditions = [Condition(False, "an attempt is left", spent)]
        conditions.append(self._usable(error))
        if not conditions[-1].holds:
            return conditions
        if retries:
            conditions.append(self._restorable(error))
        if too_large := self._weights_do_not_fit(error):
            return [*conditions, too_large]
        has_progressed = state.steps.count > self._furthest_step
        self._furthest_step = max(self._furthest_step, state.steps.count)
        has_remedy = self._remedies.any_left()
        if retries and conditions[-1].holds and (self._execution.iteration.spans_steps or not has_remedy):
            reason = "another remedy is left" if has_remedy else "every remedy has been tried"
            if has_progressed:
                reason = "progress was made"
            conditions.append(Condition(has_progressed or has_remedy, "a retry could go differently", reason))
        return conditions

    def _conditions_without_retries(self, error: BaseException) -> list[Condition]:
        """No retry was asked for, so one of these fails. It names the option that could have helped."""
        iteration = self._execution.iteration
        usable = self._usable(error)
        if not usable.holds:
            return [usable]
        if too_large := self._weights_do_not_fit(error):
            return [usable, too_large]
        if iteration.updates or not iteration.is_step or is_in_trainer(error):
            return [usable, self._restorable(error)]
        was_reset = any(each.statement == RESET_IS_ENOUGH for each in why_not_resumed(error))
        meter = _meter_for(self._state, error)
        wanted = getattr(out_of_memory(error), "wanted", None) or 0
        is_oversized = wanted > self._state.monitor.ceiling(meter)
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
        needs = _fixed_needs(self._state.models, meter)
        if needs <= self._state.monitor.ceiling(meter) + moved_bytes() + self._host_room(meter):
            return None
        reason = f"they take {format_size(needs)}; use a smaller model, LoRA or a leaner optimizer"
        return Condition(False, "the weights, gradients and optimizer state fit", reason)

    def _restorable(self, error: BaseException) -> Condition:
        execution = self._execution
        iteration = execution.iteration
        if not (iteration.is_step or execution.has_snapshot):
            return Condition(False, RESTORABLE, "it happened outside the training step")
        if iteration.spans_steps and self._ranks.rank is not None:
            return Condition(
                False, RESTORABLE, "ranks retry single steps only, and an update has been applied"
            )
        reason = execution.why_not_restorable(error)
        is_refused_despite_snapshot = reason and execution.has_snapshot
        if iteration.spans_steps and not is_in_trainer(error) and not is_refused_despite_snapshot:
            return Condition(not reason, "a snapshot of the epoch's start exists", reason or "")
        if reason and self._state.steps.writing is not None and not execution.has_snapshot:
            reason = "the optimizer's update is half applied; --snapshot step keeps a copy to go back to"
        how = "from the snapshot" if iteration.updates else "no update was applied"
        return Condition(not reason, RESTORABLE, reason or f"{how}; prints and file writes repeat")

    def _retry(self, decision: Decision | None, failed: list[BaseException]) -> None:
        """Roll back and apply a remedy. `decision` is None if it was another rank that ran out of memory."""
        state = self._state
        execution = self._execution
        meter = _meter_for(self._state, failed[0])
        release(failed.pop())
        action = "retry" if self._ranks.rank is None else "retry on all ranks"
        if execution.iteration.spans_steps:
            action = "retry the epoch"
        execution.rewind()
        if decision is not None:
            is_last = self._tries == execution.retries
            was_reset = any(each.statement == RESET_IS_ENOUGH for each in decision.conditions)
            reset, remedy = self._remedies.apply_next(decision, meter, was_reset=was_reset, is_last=is_last)
            self._untested_reset = reset if reset.holds else None
            conditions = decision.conditions
            if not reset.holds and not was_reset:
                conditions += (reset,)
            decision = replace(decision, conditions=conditions, action=f"{action} {remedy}", retried=True)
        self._open_decisions = self._ranks.share(decision)
        for each in self._open_decisions:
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
        self._final_action = f"retry {SplitBatch(self._execution).apply()}"
        self._execution.start_split()

    def _close(self, outcome: str, own_figures: str = "") -> None:
        """Log the outcome of the open decisions. `own_figures` is added to this rank's only."""
        while self._open_decisions:
            decision = self._open_decisions.pop(0)
            closed = replace(decision, outcome=outcome)
            if decision.rank == self._ranks.rank:
                conditions = decision.conditions
                if self._untested_reset:
                    conditions += (replace(self._untested_reset, holds=outcome == "succeeded"),)
                action = self._final_action or decision.action
                closed = replace(
                    decision, conditions=conditions, action=action, outcome=outcome + own_figures
                )
            self._state.log.decide(closed, replacing=decision)
        self._final_action = ""

    def _raise(self) -> NoReturn:
        assert self._error is not None
        raise self._error


def release(error: BaseException) -> None:
    """Let go of the failed attempt's frames, and so of its tensors."""
    handled = [] if (outer := sys.exception()) is None else list(chain(outer))
    for link in list(chain(error)):
        if link not in handled:
            link.__traceback__ = None


def _fixed_needs(models: Models, meter: Meter) -> int:
    """Return the bytes that no retry can lower: weights, their gradients, and optimizer state."""
    optimizers = models.optimizers()
    trained = {id(each): each for optimizer in optimizers for each in parameters_of(optimizer)}
    weights = {id(each): each for _, each in models.parameters()} | trained
    with_gradient = [each for each in trained.values() if each.requires_grad]
    _, _, optimizer_state = models.tensors()
    tensors = [*weights.values(), *with_gradient, *optimizer_state]
    held = sum(each.numel() * each.itemsize for each in tensors if each.device == meter.device)
    return held + sum(sum(state_to_come(each, meter.device, with_gradient=False)) for each in optimizers)


def _meter_for(state: RunState, error: BaseException) -> Meter:
    """Return the meter of the device that ran out of memory."""
    named = getattr(out_of_memory(error), "device", None)
    monitor = state.monitor
    # Before the first step, the run may still be watching the CPU.
    others = meters() if monitor.meter.name == "cpu" and named != "cpu" else monitor.further
    return next((meter for meter in others if meter.name == named), monitor.meter)

"""Runs retry units: keeps the stack of those under way, and gives each the run's events and its errors."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from torchdebug._introspect.scripted import restore_message
from torchdebug._torch_private.dispatch import last_failure
from torchdebug._torch_private.training import Backward
from torchdebug._util.exceptions import OptionError, PeerFailedError
from torchdebug._util.oom import out_of_memory
from torchdebug.memory.moved import moved_bytes
from torchdebug.reports.decision import Condition
from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.distributed import votes
from torchdebug.training.distributed.ranks import PeerOutOfMemory, Ranks
from torchdebug.training.events import Actor, Call
from torchdebug.training.recovery.optimizer.guard import UpdateGuard
from torchdebug.training.recovery.rerun.closed_loop import ClosedLoop
from torchdebug.training.recovery.rerun.compare import Comparison
from torchdebug.training.recovery.rerun.execution import UnitExecution
from torchdebug.training.recovery.rerun.recovery import RESTORABLE, Recovery, describe_failure
from torchdebug.training.recovery.rerun.rollback.gradients import InexactRetry
from torchdebug.training.recovery.rerun.rollback.injected_faults import triggers_of
from torchdebug.training.recovery.rerun.rollback.savepoint import Savepoint
from torchdebug.training.recovery.rerun.unit import RestartAttempt, RetryUnit, UnitRole
from torchdebug.training.recovery.resume.resumer import Resumer
from torchdebug.training.state import RunState
from torchdebug.training.state.clock import NEXT_ITEM
from torchdebug.training.state.models import is_stateless
from torchdebug.training.state.steps import BETWEEN, FORWARD, Stop
from torchdebug.training.watch.loaders import LoaderPasses

# A loop that has not trained for this many iterations gets no more savepoints, until it does.
_IDLE_EXECUTIONS = 3


class RetryRunner(Actor):
    """Owns the stack of units that are running, their savepoints, and the error that is leaving them.

    A unit's code runs as `for attempt in runner.attempts(unit): with attempt: ...`.
    """

    def __init__(
        self,
        state: RunState,
        checkpointing: Checkpointing,
        guard: UpdateGuard,
        resumer: Resumer,
        loaders: LoaderPasses,
        ranks: Ranks,
    ) -> None:
        self.stack: list[UnitExecution] = []
        self.failed: tuple[BaseException, UnitExecution] | None = None
        """The propagating error and the execution that has considered retrying it, so none decides twice."""
        self._state = state
        self._steps = state.steps
        self._checkpointing = checkpointing
        self._guard = guard
        self._ranks = ranks
        self._comparison = Comparison(is_wanted=state.options.compare)
        self._resumer = resumer
        self._loaders = loaders
        resumer.is_suspended = lambda: self._comparison.is_measuring
        self._recoveries: dict[UnitExecution, Recovery] = {}
        self._is_running = False

    def attempts(
        self, unit: RetryUnit, savepoint: Savepoint | None = None
    ) -> Iterator[AbstractContextManager[None]]:
        """Yield a context manager for each attempt. `savepoint` is one that has been taken already."""
        if unit.role is UnitRole.UNKNOWN and not unit.has_trained:
            is_idle = unit.activity_seen == self._steps.activity
            unit.activity_seen = self._steps.activity
            unit.idle_executions = unit.idle_executions + 1 if is_idle else 0
            if unit.idle_executions > _IDLE_EXECUTIONS:
                yield nullcontext()
                return
        execution = self._begin(unit, savepoint)
        try:
            while True:
                yield (attempt := _Attempt(self, execution))
                if attempt.then is None:
                    return
                # Only now has the handler been left, which pinned the failed frames.
                then = attempt.then
                attempt.then = None
                try:
                    then()
                except Exception as error:
                    self.failed = error, execution
                    raise
        finally:
            self._recoveries.pop(execution, None)

    def end_epoch(self) -> None:
        for execution in self.stack:
            if execution.unit.role is UnitRole.UNKNOWN:
                execution.drop_savepoint()  # Each epoch has a snapshot of its own.
        self._state.epochs.end()

    def error_left_run(self, error: BaseException) -> None:
        is_ours = out_of_memory(error) and not isinstance(error, PeerFailedError)
        if is_ours and (self.failed is None or self.failed[0] is not error):
            outside = Condition(False, RESTORABLE, "it did not happen inside run.step")
            self._state.log.decide(describe_failure(self._state, self._ranks.rank, error, outside))

    @contextmanager
    def around_run(self) -> Iterator[None]:
        try:
            self._is_running = True
            self._ranks.start()
            self._meet_known_models()
            yield
        finally:
            self._is_running = False
            self._ranks.stop()

    def model_found(self, model: nn.Module) -> None:
        if self._is_running:
            self._ranks.meet(model)

    def device_selected(self, *, has_changed: bool) -> None:
        for savepoint in self._savepoints():
            savepoint.journal.randomness.add_started_devices()
        if has_changed:
            for execution in self.stack:
                execution.start_allocated = self._state.monitor.allocated()

    def around_call(self, call: Call) -> None:
        for savepoint in self._savepoints():
            if id(call.module) not in savepoint.collector.seen and not is_stateless(call.module):
                savepoint.include({type(call.module).__name__: call.module})
        if call.is_training:
            self.failed = None  # The user's own handler has dealt with it.
            for execution in self.stack:
                execution.has_forward = True

    def before_backward(self, backward: Backward) -> None:
        self.failed = None
        if self.stack and (split := self.stack[-1].split) is not None:
            if split.is_done or not backward.accumulates:
                raise OptionError(
                    "--split works only on a step with one backward; leave it out and lower the batch size"
                )
            split.weigh(backward)

    @contextmanager
    def around_backward(self, backward: Backward, *, is_nested: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for execution in self.stack:
                if (savepoint := execution.savepoint) and (not execution.has_snapshot or execution.split):
                    savepoint.gradients.copy(self._ranks.shared_weights())
                    stack.enter_context(savepoint.gradients.around(backward, is_nested=is_nested))
            yield

    def check_backward(self, backward: Backward) -> None:
        if not self.stack:
            return
        execution = self.stack[-1]
        if (split := execution.split) and execution.savepoint:
            split.end_part(list(execution.savepoint.gradients.leaves.values()), execution.unit.after_backward)
            if not split.is_done:
                execution.restart(split.bind_part)
        execution.backwards += 1
        if recovery := self._recoveries.get(execution):
            recovery.after_backward()
        self._comparison.after_backward(execution)

    def gradients_unscaled(self, scaler: GradScaler) -> None:
        for savepoint in self._savepoints():
            savepoint.gradients.unscaled()

    def confirm_update(self, optimizer: Optimizer) -> None:
        if self.stack:
            self._ranks.vote(votes.UPDATE)
        for execution in self.stack:
            if execution.has_snapshot and execution.savepoint is not None:
                execution.savepoint.include({type(optimizer).__name__: optimizer})
            if execution.pending_restart:
                execution.restart(execution.pending_restart.then)

    def update_started(self, optimizer: Optimizer) -> None:
        for execution in self.stack:
            execution.updates[id(optimizer)] += 1
        if not self.stack or (execution := self.stack[-1]).has_inner:
            return
        if (unit := execution.unit).role is UnitRole.UNKNOWN and not unit.is_function:
            unit.closed_loop = unit.closed_loop or ClosedLoop.around_here()

    def after_update(self, optimizer: Optimizer) -> None:
        for execution in self.stack:
            if not execution.has_snapshot:  # There is no way back, so stop holding the old state.
                execution.drop_savepoint()

    def data_taken(self, tensor: Tensor, data: Tensor) -> None:
        for savepoint in self._savepoints():
            savepoint.journal.tensors.data_taken(tensor, data)
            savepoint.gradients.data_taken(tensor)

    def data_replaced(self, tensor: Tensor, data: Tensor) -> None:
        for savepoint in self._savepoints():
            savepoint.journal.tensors.data_replaced(tensor, data)
            savepoint.gradients.data_taken(tensor)

    def around_suspension(self) -> None:
        for execution in self.stack:
            execution.had_prompt = True

    def report_fields(self) -> dict[str, Any]:
        return {"comparison": tuple(self._comparison.trials.values())}

    def enter(self, execution: UnitExecution) -> None:
        self._set_stack([*self.stack, execution])
        execution.pending_restart = None
        if execution.savepoint:
            execution.savepoint.gradients.arm_write_detector()
        if execution.unit.role is UnitRole.STEP or execution.unit.is_function:
            self._steps.enter(FORWARD)

    def leave(self, execution: UnitExecution, error: BaseException | None) -> Callable[[], None] | None:
        """End an attempt. Return what prepares another, or None to let `error` through."""
        self._set_stack(self.stack[:-1])
        if execution.savepoint:  # Now, as measuring memory would trip the detector too.
            execution.savepoint.gradients.disarm_write_detector()
        execution.has_ended_steps = self._steps.count > execution.mark.steps
        if (error := error or execution.pending_restart or self._wait_for_ranks(execution)) is None:
            self._finish(execution)
            return None
        if isinstance(error, PeerOutOfMemory) and execution.is_step:
            return self._recovery(execution).on_peer_failure(error)
        if isinstance(error, RestartAttempt):
            return error.then if error.execution is execution else None
        if isinstance(error, InexactRetry) and execution in self._recoveries:
            return self._recovery(execution).abandon(str(error))
        return None if isinstance(error, Stop) else self._fail(execution, error)

    def _meet_known_models(self) -> None:
        """Apart from `around_run`, whose variables would keep a model alive for the whole run."""
        for model in self._state.models.known():
            self._ranks.meet(model)

    def _begin(self, unit: RetryUnit, savepoint: Savepoint | None) -> UnitExecution:
        self.failed = None  # The user's own handler has dealt with it.
        self._steps.end_if_complete()
        if unit.role is UnitRole.STEP or unit.is_function:
            self._steps.begin()
        if unit.role is UnitRole.STEP or unit.has_trained:
            self._ranks.before_unit()
        execution = UnitExecution(unit, self._state, self._checkpointing, self._ranks, savepoint)
        execution.draws_before = self._loaders.draws
        return execution

    def _set_stack(self, stack: list[UnitExecution]) -> None:
        self.stack, roles = stack, [execution.unit.role for execution in stack]
        self._steps.is_in_unit = UnitRole.STEP in roles
        self._steps.is_around_loop = bool(roles) and roles[-1] in (UnitRole.EPOCH, UnitRole.OUTER)

    def _savepoints(self) -> list[Savepoint]:
        return [execution.savepoint for execution in self.stack if execution.savepoint is not None]

    def _recovery(self, execution: UnitExecution) -> Recovery:
        if execution not in self._recoveries:
            self._recoveries[execution] = Recovery(
                execution, lambda meter: moved_bytes() + self._resumer.host_room(meter)
            )
        return self._recoveries[execution]

    def _wait_for_ranks(self, execution: UnitExecution) -> PeerOutOfMemory | None:
        """No rank leaves a step that another may yet have to take back."""
        try:
            if execution.is_step and not execution.has_inner:
                self._ranks.vote(votes.END_OF_STEP)
        except PeerOutOfMemory as unwinding:
            return unwinding
        return None

    def _fail(self, execution: UnitExecution, error: BaseException) -> Callable[[], None] | None:
        restore_message(error, last_failure())
        if execution.split:
            execution.split.return_gradients()
        if (optimizer := self._guard.undo_first_state(error)) is not None:
            for each in (*self.stack, execution):
                each.updates -= Counter([id(optimizer)])
        if self.failed is None or self.failed[0] is not error:
            if not (execution.is_step or execution.has_snapshot or execution.unit.is_outermost):
                return None
            self.failed = error, execution
        elif not execution.has_snapshot or self.failed[1].has_snapshot:
            return None  # An inner unit has decided, and this one could do no better.
        if not out_of_memory(error):
            return None
        if execution.savepoint:
            execution.savepoint.exempt |= triggers_of(error)
        then = self._comparison.on_failure(execution, error) or self._recovery(execution).on_failure(error)
        if then is not None:
            self.failed = None
        return then

    def _finish(self, execution: UnitExecution) -> None:
        steps = self._steps
        unit = execution.unit
        has_trained = bool(execution.backwards or execution.updates or execution.has_inner)
        execution.savepoint = None
        if has_trained or unit.role is UnitRole.STEP:
            steps.end_if_complete()
            if not steps.is_open:
                steps.enter(BETWEEN)
        if recovery := self._recoveries.pop(execution, None):
            recovery.on_success()
        if has_trained:
            unit.has_trained, unit.backwards = True, max(unit.backwards, execution.backwards)
            # A loop inside one batch, such as a critic's, is no epoch.
            is_inside_pass = self._loaders.is_midway and self._loaders.draws == execution.draws_before
            unit.is_epoch, unit.has_inner = (
                execution.is_like_epoch and not is_inside_pass,
                execution.has_inner,
            )
            if self.stack:
                self.stack[-1].has_inner = True
                self.stack[-1].has_inner_update |= bool(execution.updates)
            if unit.is_epoch and not execution.has_ended_epochs:
                self.end_epoch()
            elif not (unit.is_function or execution.has_inner):
                steps.clock.switch(NEXT_ITEM)
            if not unit.is_function:  # The caller of a function is owed its result first.
                steps.stop_if_done()


class _Attempt:
    """A class and not a generator, which would add its frames to the user's traceback."""

    def __init__(self, runner: RetryRunner, execution: UnitExecution) -> None:
        self._runner = runner
        self._execution = execution
        self.then: Callable[[], None] | None = None

    def __enter__(self) -> None:
        self._runner.enter(self._execution)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.then = self._runner.leave(self._execution, error)
        return self.then is not None

"""Runs the body of each of the user's loops, and runs it again where a retry, a split or `--compare` asks.

A *unit* is such a body. An *execution* is one iteration of it, and an *attempt* is one try at that iteration.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from torchdebug._introspect.scripted import restore_message
from torchdebug._torch_private.dispatch import last_failure
from torchdebug._torch_private.training import Backward
from torchdebug._util.exceptions import OptionError, PeerFailedError
from torchdebug._util.oom import out_of_memory
from torchdebug.reports.decision import Condition
from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.distributed import votes
from torchdebug.training.distributed.ranks import PeerOutOfMemory, Ranks
from torchdebug.training.events import Actor, Call
from torchdebug.training.recovery.optimizer.guard import UpdateGuard
from torchdebug.training.recovery.rerun.compare import Comparison
from torchdebug.training.recovery.rerun.execution import UnitExecution
from torchdebug.training.recovery.rerun.failed_step import FailedStep
from torchdebug.training.recovery.rerun.recovery import RESTORABLE, Recovery, describe_failure
from torchdebug.training.recovery.rerun.rollback.gradients import InexactRetry
from torchdebug.training.recovery.rerun.rollback.savepoint import Savepoint
from torchdebug.training.recovery.rerun.unit import RestartAttempt, RetryUnit
from torchdebug.training.recovery.resume.resumer import Resumer
from torchdebug.training.state import RunState
from torchdebug.training.state.models import is_stateless
from torchdebug.training.state.steps import Stop
from torchdebug.training.watch.loops import Loops, Role

SIGNALS = (Stop, RestartAttempt, InexactRetry, PeerOutOfMemory)
"""The exceptions with which a run steers the user's code. A bare `except` must not keep them."""


class RetryRunner(Actor):
    """Owns the executions under way, and passes the run's events and errors on to them.

    A unit's code runs as `for attempt in runner.attempts(unit): with attempt: ...`.
    """

    def __init__(
        self,
        state: RunState,
        loops: Loops,
        checkpointing: Checkpointing,
        guard: UpdateGuard,
        resumer: Resumer,
        ranks: Ranks,
    ) -> None:
        self._state = state
        self._loops = loops
        self._checkpointing = checkpointing
        self._guard = guard
        self._resumer = resumer
        self._ranks = ranks
        self._stack: list[UnitExecution] = []
        self._recoveries: dict[UnitExecution, Recovery] = {}
        self._failure: tuple[BaseException, UnitExecution] | None = None
        """The propagating error and the execution that has considered retrying it, so none decides twice."""
        self._comparison = Comparison(is_wanted=state.options.compare)
        resumer.is_suspended = lambda: self._comparison.is_measuring

    def attempts(self, unit: RetryUnit) -> Iterator[AbstractContextManager[None]]:
        """Yield a context manager for each attempt at one iteration of the unit's loop."""
        iteration = self._loops.begin(unit.loop)
        if iteration is None:
            yield nullcontext()
            return
        self.forget_failure()
        if unit.loop.role is Role.STEP or unit.loop.has_trained:
            self._ranks.before_unit()
        execution = UnitExecution(unit, iteration, self._state, self._checkpointing, self._ranks)
        attempt = _Attempt(self, execution)
        try:
            yield attempt
            while attempt.prepare_next is not None:
                try:
                    attempt.prepare_next()  # Not in `__exit__`, where the error still pins the failed frames.
                except Exception as error:
                    self._failure = (error, execution)
                    raise
                attempt.prepare_next = None
                yield attempt
        finally:
            self._recoveries.pop(execution, None)

    def failed_step(self) -> FailedStep | None:
        """Return the step whose error ended the run, if any."""
        if self._failure is None:
            return None
        error, execution = self._failure
        return FailedStep(execution, error)

    def forget_failure(self) -> None:
        """Let go of the last error. If training goes on, the user's own handler has dealt with it."""
        self._failure = None

    def error_left_run(self, error: BaseException) -> None:
        """Record a decision for running out of memory outside any unit."""
        if out_of_memory(error) and not isinstance(error, PeerFailedError) and not self._decider_of(error):
            outside = Condition(False, RESTORABLE, "it did not happen inside run.step")
            self._state.log.decide(describe_failure(self._state, self._ranks.rank, error, outside))

    def device_selected(self, *, has_changed: bool) -> None:
        for savepoint in self._savepoints():
            savepoint.randomness.add_started_devices()
        if has_changed:
            for execution in self._stack:
                execution.start_allocated = self._state.monitor.allocated()

    def around_call(self, call: Call) -> None:
        for execution in self._stack:
            if execution.savepoint and not is_stateless(call.module):
                execution.also_save(call.module)
        if call.is_training:
            self.forget_failure()

    def before_backward(self, backward: Backward) -> None:
        self.forget_failure()
        split = self._stack[-1].split if self._stack else None
        if split is None:
            return
        if split.is_done or not backward.accumulates:
            raise OptionError(
                "--split works only on a step with one backward; leave it out and lower the batch size"
            )
        split.weigh(backward)

    @contextmanager
    def around_backward(self, backward: Backward, *, is_nested: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for execution in self._stack:
                # A snapshot has copied the gradients, but a split needs to know which backward reaches.
                if execution.savepoint and (not execution.has_snapshot or execution.split):
                    gradients = execution.savepoint.gradients
                    gradients.copy(self._ranks.shared_weights())
                    stack.enter_context(gradients.around(backward, is_nested=is_nested))
            yield

    def check_backward(self, backward: Backward) -> None:
        if not self._stack:
            return
        execution = self._stack[-1]
        split = execution.split
        if split and execution.savepoint:
            split.end_part(list(execution.savepoint.gradients.leaves.values()), execution.unit.after_backward)
            if not split.is_done:
                execution.iteration.backwards -= 1  # All the parts together count as one.
                execution.restart(split.bind_part)
        self._comparison.after_backward(execution)

    def gradients_unscaled(self, scaler: GradScaler) -> None:
        for savepoint in self._savepoints():
            savepoint.gradients.unscaled()

    def confirm_update(self, optimizer: Optimizer) -> None:
        if self._stack:
            self._ranks.vote(votes.UPDATE)
        for execution in self._stack:
            if execution.has_snapshot:
                execution.also_save(optimizer)
            if execution.pending_restart:
                execution.restart(execution.pending_restart.prepare_next)

    def after_update(self, optimizer: Optimizer) -> None:
        for execution in self._stack:
            if not execution.has_snapshot:  # There is no way back, so stop holding the old state.
                execution.drop_savepoint()

    def data_taken(self, tensor: Tensor, data: Tensor) -> None:
        for savepoint in self._savepoints():
            savepoint.tensors.data_taken(tensor, data)
            savepoint.gradients.data_taken(tensor)

    def data_replaced(self, tensor: Tensor, data: Tensor) -> None:
        for savepoint in self._savepoints():
            savepoint.tensors.data_replaced(tensor, data)
            savepoint.gradients.data_taken(tensor)

    def around_suspension(self) -> None:
        for execution in self._stack:
            execution.had_prompt = True

    def report_fields(self) -> dict[str, Any]:
        return {"comparison": tuple(self._comparison.trials.values())}

    def start_attempt(self, execution: UnitExecution) -> None:
        self._stack.append(execution)
        execution.pending_restart = None
        if execution.savepoint:
            execution.savepoint.gradients.arm_write_detector()
        self._loops.enter(execution.iteration)

    def end_attempt(self, execution: UnitExecution, error: BaseException | None) -> Callable[[], None] | None:
        """Return what prepares another attempt, or None to end the execution and let any `error` through."""
        self._stack.pop()
        self._loops.leave()
        if execution.savepoint:  # Now, as measuring memory would trip the detector too.
            execution.savepoint.gradients.disarm_write_detector()
        error = error or execution.pending_restart or self._wait_for_ranks(execution)
        if error is None:
            self._finish(execution)
            return None
        if isinstance(error, PeerOutOfMemory) and execution.iteration.is_step:
            return self._recovery(execution).on_peer_failure(error)
        if isinstance(error, RestartAttempt):
            return error.prepare_next if error.execution is execution else None
        if isinstance(error, InexactRetry) and execution in self._recoveries:
            return self._recovery(execution).abandon(str(error))
        if isinstance(error, Stop):
            return None
        return self._fail(execution, error)

    def _savepoints(self) -> list[Savepoint]:
        return [execution.savepoint for execution in self._stack if execution.savepoint is not None]

    def _recovery(self, execution: UnitExecution) -> Recovery:
        if execution not in self._recoveries:
            self._recoveries[execution] = Recovery(execution, self._resumer.host_room)
        return self._recoveries[execution]

    def _decider_of(self, error: BaseException) -> UnitExecution | None:
        """Return the execution that has already considered retrying after this error."""
        if self._failure is not None and self._failure[0] is error:
            return self._failure[1]
        return None

    def _wait_for_ranks(self, execution: UnitExecution) -> PeerOutOfMemory | None:
        """Wait until all ranks have ended the step. If one ran out of memory, return that signal."""
        try:
            if execution.iteration.is_step and not execution.iteration.has_inner_training:
                self._ranks.vote(votes.END_OF_STEP)
        except PeerOutOfMemory as unwinding:
            return unwinding
        return None

    def _fail(self, execution: UnitExecution, error: BaseException) -> Callable[[], None] | None:
        """Return what prepares another attempt after `error`, or None if this execution will not retry."""
        restore_message(error, last_failure())
        if execution.split:
            execution.split.return_gradients()
        optimizer = self._guard.undo_first_state(error)
        if optimizer is not None:  # It failed before it wrote to any weight.
            for each in (*self._stack, execution):
                each.iteration.updates -= Counter([id(optimizer)])
        inner = self._decider_of(error)
        if inner is None:
            iteration = execution.iteration
            if not (iteration.is_step or execution.has_snapshot or iteration.loop.is_whole_cell):
                return None
            self._failure = (error, execution)
        elif inner.has_snapshot or not execution.has_snapshot:
            return None  # An inner unit has decided, and this one could do no better.
        if not out_of_memory(error):
            return None
        prepare_next = self._comparison.on_failure(execution, error)
        if prepare_next is None:
            prepare_next = self._recovery(execution).on_failure(error)
        if prepare_next is not None:
            self.forget_failure()
        return prepare_next

    def _finish(self, execution: UnitExecution) -> None:
        execution.savepoint = None
        if recovery := self._recoveries.pop(execution, None):
            recovery.on_success()
        self._loops.finish(execution.iteration)
        if execution.unit.loop.is_epoch:  # Each epoch has a snapshot of its own.
            for outer in self._stack:
                if outer.unit.loop.role is Role.UNKNOWN:
                    outer.drop_savepoint()


class _Attempt:
    """The context manager around an attempt. It swallows the error if another attempt is to follow.

    It is a class because a generator would add its frames to the user's traceback.
    """

    def __init__(self, runner: RetryRunner, execution: UnitExecution) -> None:
        self._runner = runner
        self._execution = execution
        self.prepare_next: Callable[[], None] | None = None

    def __enter__(self) -> None:
        self._runner.start_attempt(self._execution)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.prepare_next = self._runner.end_attempt(self._execution, error)
        return self.prepare_next is not None

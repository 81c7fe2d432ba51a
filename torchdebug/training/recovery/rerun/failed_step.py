"""The step in which a run failed, as `%replay` needs it."""

from collections.abc import Callable

from torchdebug._util.oom import chain, is_sticky
from torchdebug.training.options import USUAL_RETRIES
from torchdebug.training.recovery.rerun.execution import UnitExecution


class FailedStep:
    """Make it as soon as the run has ended. It notes the state then, so as never to undo later work."""

    def __init__(self, execution: UnitExecution, error: BaseException) -> None:
        self.unit = execution.unit
        self.number = execution.mark.steps + 1
        self.obstacle = _obstacle(execution, error)
        """Why the step could not be replayed even right after it failed, or None."""
        self._execution = execution
        self._has_changed: Callable[[], bool] = lambda: False
        if self.obstacle is None and execution.savepoint is not None:
            self._has_changed = execution.savepoint.watch_for_changes()

    def roll_back(self) -> str | None:
        """Go back to the start of the step, or else return why that must not be done."""
        if self.obstacle is not None:
            return self.obstacle
        if self._has_changed() or self._execution.why_not_restorable():
            return (
                "the model, a variable or a random generator has changed since the step failed, and a replay "
                "would undo that. Run the cell again with --trace"
            )
        assert self._execution.savepoint is not None
        self._execution.savepoint.roll_back()
        return None


def _obstacle(execution: UnitExecution, error: BaseException) -> str | None:
    iteration = execution.iteration
    savepoint = execution.savepoint
    if any(map(is_sticky, chain(error))):
        return "the device cannot be used until the process is restarted"
    if not iteration.is_step:
        reason = "the error did not come from the body of the loop that calls backward"
    elif execution.mark.has_backward or (savepoint and savepoint.gradients.carries_earlier_batches):
        reason = "the step adds to earlier gradients, and the fault may lie in a batch that is gone"
    elif not (execution.wants_savepoint or iteration.spans_steps):
        option = "--snapshot step" if iteration.updates else f"--retries {USUAL_RETRIES}"
        return f"no state was saved. Run the cell again with {option}, or with --trace"
    else:
        reason = execution.why_not_restorable(error) or ""
    return f"{reason}. Run the cell again with --trace" if reason else None

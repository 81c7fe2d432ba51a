"""`%replay`: rolling the failed step back, and running it again with `--trace`."""

import sys
from dataclasses import replace
from traceback import walk_tb

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from torchdebug._util.oom import chain, is_sticky, out_of_memory
from torchdebug.notebook.cell import Cell
from torchdebug.reports.error import RunContext
from torchdebug.training.options import USUAL_RETRIES
from torchdebug.training.output.listener import Listener
from torchdebug.training.recovery.rerun.rollback.gradients import InexactRetry
from torchdebug.training.run import Run
from torchdebug.training.state.steps import BACKWARD

_OFFER = "`%replay` rolls this step back and runs it alone with --trace."


def offer_replay(run: Run, error: Exception) -> None:
    """End the error's report with the offer, where a trace would tell more and the step can be taken back."""
    if (context := RunContext.of(error)) is None or (failed := run.retries.failed) is None:
        return
    if run.state.options.trace or out_of_memory(error) or any(map(is_sticky, chain(error))):
        return
    execution = failed[1]
    needs_trace = context.phase == BACKWARD or isinstance(error, FloatingPointError)
    if needs_trace and execution.is_step and not execution.why_not_restorable(error):
        replace(context, notes=(*context.notes, _OFFER)).attach(error)


def replay_failure(shell: InteractiveShell) -> object:
    error = getattr(sys, "last_value", None)
    frames = [frame for frame, _ in walk_tb(getattr(error, "__traceback__", None))]
    # The run lives on only in the failed frames, so releasing them frees its savepoint too.
    variables = next(
        (frame.f_locals for frame in reversed(frames) if frame.f_code is Cell.execute.__code__), {}
    )
    failed: Run | None = variables.get("run")
    if failed is None or failed.retries.failed is None or not failed.retries.failed[1].is_step:
        raise UsageError(
            "%replay: there is no failed step; it works right after a step fails under %%train_step"
        )
    execution = failed.retries.failed[1]
    cell = variables["self"]
    if not (execution.savepoint or execution.wants_savepoint or execution.spans_steps):
        option = "--snapshot step" if execution.updates else f"--retries {USUAL_RETRIES}"
        raise UsageError(
            f"%replay needs the state from before the step, and none was saved. Run the cell again with "
            f"{option}, or with --trace to get the same report at once"
        )
    if reason := execution.why_not_restorable(error):
        raise UsageError(f"%replay cannot roll the step back exactly: {reason}")
    assert execution.savepoint is not None
    execution.savepoint.roll_back()
    failed.retries.failed = None
    options = replace(
        failed.state.options,
        trace=True,
        repeat=1,
        max_steps=None,
        retries=0,
        compare=False,
        snapshot_dir=None,
        reset="never",
    )
    run = Run(options, shell.user_ns, Listener())
    run.state.steps.count, run.state.models.expects_updates = (
        execution.mark.steps,
        failed.state.models.expects_updates,
    )
    unit = cell.unit(cell.found.units.index(execution.unit))
    unit.prepare(run)
    savepoint = execution.savepoint
    del error, frames, variables, failed, execution
    print(f"Replaying step {run.state.steps.count + 1} with --trace.")
    try:
        value = unit.execute(run, savepoint)
    except InexactRetry as reason:
        raise UsageError(f"%replay cannot run the step exactly: {reason}") from None
    print("It did not fail this time, and its work stands.")
    return value

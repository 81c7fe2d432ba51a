"""`%replay`: rolling the failed step back, and running it again with `--trace`."""

import sys
from dataclasses import replace
from traceback import walk_tb

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from torchdebug._oom import chain, is_sticky, out_of_memory
from torchdebug.notebook.cell import Cell
from torchdebug.reports.run_context import RunContext
from torchdebug.training.engine import Run
from torchdebug.training.listener import Listener
from torchdebug.training.rollback.gradients import InexactRetry
from torchdebug.training.steps import BACKWARD

_OFFER = "`%replay` rolls this step back and runs it alone with --trace."


def offer_replay(run: Run, error: Exception) -> None:
    """End the error's report with the offer, where a trace would tell more and the step can be taken back."""
    if (context := RunContext.of(error)) is None or run.failed is None or run.options.trace:
        return
    if out_of_memory(error) or any(map(is_sticky, chain(error))):
        return
    turn, needs_trace = run.failed[1], context.phase == BACKWARD or isinstance(error, FloatingPointError)
    if needs_trace and turn.is_unit and not turn.obstacle(error):
        replace(context, notes=(*context.notes, _OFFER)).attach(error)


def replay_failure(shell: InteractiveShell) -> object:
    error = getattr(sys, "last_value", None)
    frames = [frame for frame, _ in walk_tb(getattr(error, "__traceback__", None))]
    # The run lives on only in the failed frames, so releasing them frees its savepoint too.
    variables = next(
        (frame.f_locals for frame in reversed(frames) if frame.f_code is Cell.execute.__code__), {}
    )
    failed: Run | None = variables.get("run")
    if failed is None or failed.failed is None or not failed.failed[1].is_unit:
        raise UsageError(
            "%replay: there is no failed step; it works right after a step fails under %%train_step"
        )
    turn, cell = failed.failed[1], variables["self"]
    if obstacle := turn.obstacle(error):
        raise UsageError(f"%replay cannot roll the step back exactly: {obstacle}")
    assert turn.savepoint is not None
    turn.savepoint.roll_back()
    failed.failed = None
    options = replace(
        failed.options,
        trace=True,
        repeat=1,
        max_steps=None,
        retries=0,
        compare=False,
        snapshot_dir=None,
        reset="never",
    )
    run = Run(options, shell.user_ns, Listener())
    run.steps.count, run.expects_updates = turn.mark.steps, failed.expects_updates
    unit = cell.unit(cell.found.sites.index(turn.site))
    unit.prepare(run)
    savepoint = turn.savepoint
    del error, frames, variables, failed, turn
    print(f"Replaying step {run.steps.count + 1} with --trace.")
    try:
        value = unit.execute(run, savepoint)
    except InexactRetry as reason:
        raise UsageError(f"%replay cannot run the step exactly: {reason}") from None
    print("It did not fail this time, and its work stands.")
    return value

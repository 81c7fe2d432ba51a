"""`%replay`: rolling the failed step back, and running it again with `--trace`."""

import sys
from dataclasses import replace
from traceback import walk_tb

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from torchdebug._util.oom import out_of_memory
from torchdebug.errors.trace_result import TraceResult
from torchdebug.notebook.cell import Cell
from torchdebug.reports.error import RunContext
from torchdebug.training.output.listener import Listener
from torchdebug.training.run import Run
from torchdebug.training.state.steps import BACKWARD

_OFFER = "`%replay` rolls this step back and runs it alone with --trace."


def offer_replay(cell: Cell, run: Run, error: BaseException) -> None:
    """Keep the failed step. If it can be replayed and a trace would tell more, the error's report says so."""
    step = cell.failed_step = run.retries.failed_step()
    context = RunContext.of(error)
    if step is None or step.obstacle or context is None or run.state.options.trace or out_of_memory(error):
        return
    trace = TraceResult.of(error)
    if trace is not None and (trace.repeated or trace.remarks):
        return
    if context.phase == BACKWARD or isinstance(error, FloatingPointError):
        replace(context, notes=(*context.notes, _OFFER)).attach(error)


def replay_failure(shell: InteractiveShell) -> object:
    cell, run = _roll_back_last_failure(shell)
    print(f"Replaying step {run.state.steps.count + 1} with --trace.")
    cell.prepare(run)
    value = cell.execute(run)
    print("It did not fail this time, and its work stands.")
    return value


def _roll_back_last_failure(shell: InteractiveShell) -> tuple[Cell, Run]:
    """Return a cell of just the failed step, and a run for it."""
    # Only the failed frames keep the cell alive, so releasing them frees the saved state too.
    traceback = getattr(getattr(sys, "last_value", None), "__traceback__", None)
    frames = [frame for frame, _ in walk_tb(traceback) if frame.f_code is Cell.execute.__code__]
    cell: Cell | None = frames[-1].f_locals.get("self") if frames else None
    if cell is None or cell.failed_step is None:
        raise UsageError(
            "%replay: there is no failed step; it works right after a step fails under %%train_step"
        )
    step = cell.failed_step
    if reason := step.roll_back():
        raise UsageError(f"%replay cannot run step {step.number} again: {reason}")
    cell.failed_step = None
    failed: Run = frames[-1].f_locals["run"]
    failed.retries.forget_failure()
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
    run.state.steps.count = step.number - 1
    run.state.models.expects_updates = failed.state.models.expects_updates
    return cell.only(step.unit), run

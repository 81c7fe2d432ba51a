"""What `%%train_step` and `%replay` do once their line has been read."""

import sys
from dataclasses import replace
from traceback import walk_tb
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from torch import nn
from torch.optim import Optimizer

from torchdebug._exceptions import OptionError
from torchdebug.notebook.cell import Cell
from torchdebug.notebook.live import LiveListener, without_last_failure
from torchdebug.notebook.release import release_last_error
from torchdebug.training.engine import Run
from torchdebug.training.listener import Listener
from torchdebug.training.options import Options
from torchdebug.training.progress import TextListener
from torchdebug.training.rollback.gradients import InexactRetry

_NOTHING_TRAINED = (
    "%%train_step: the cell ran as usual, but trained nothing: there was no backward or optimizer step."
)


def train(shell: InteractiveShell, line: str, body: str, parsed: dict[str, Any]) -> object:
    output, opens_shell = parsed.pop("output"), parsed.pop("shell")
    if isinstance(held := shell.user_ns.get(output), nn.Module | Optimizer):
        raise OptionError(
            f"-o {output} would replace your {type(held).__name__} with the report; try -o report"
        )
    parsed["modules"] = tuple(parsed["modules"])
    options = Options(**parsed)
    cell = Cell.parse(shell, line, body)
    run = Run(options, shell.user_ns, LiveListener(shell) if hasattr(shell, "kernel") else _Printed())
    cell.prepare(run)
    run.release_tracebacks = lambda: release_last_error(shell)
    if opens_shell:
        from torchdebug.shell.debug_shell import debug_shell

        run.before_first_step = lambda: debug_shell(shell.user_ns, shell.user_global_ns)
    try:
        value = cell.execute(run)
    finally:
        if output and run.ending != "running":
            shell.user_ns[output] = run.report()
    if not run.steps.count:
        print(_NOTHING_TRAINED)
    return value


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
    fresh = {
        "repeat": 1,
        "max_steps": None,
        "retries": 0,
        "compare": False,
        "snapshot_dir": None,
        "reset": "never",
    }
    run = Run(replace(failed.options, trace=True, **fresh), shell.user_ns, Listener())  # type: ignore[arg-type]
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


class _Printed(TextListener):
    def __init__(self) -> None:
        super().__init__(print, print)

    def ended(self, run: Run) -> None:
        super().ended(run)
        if run.steps.count:  # The decisions have been printed as they were made.
            print(replace(without_last_failure(run.report()), decisions=()))

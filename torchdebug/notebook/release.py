"""After running out of memory or an interrupt, keep the frames for a post-mortem until their memory matters.

It matters once a cell does more than look, and the frames alone keep much alive. That is measured before such
a cell, leaving out the variables that it is about to replace, and again after it.
"""

import ast
import multiprocessing
import sys
import traceback
from collections.abc import Collection
from contextlib import ExitStack
from typing import TYPE_CHECKING

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell

from torchdebug._util.sizes import MIB
from torchdebug.memory.failures import clear_frames, held_only_by, should_release
from torchdebug.notebook.cell_effects import only_looks, replaced_by
from torchdebug.notebook.settings import TorchDebug
from torchdebug.reports.error import RunContext
from torchdebug.shell.ipython_private import forget_last_error, forget_outputs
from torchdebug.shell.last_error import SavedLastError

if TYPE_CHECKING:
    from torchdebug.reports.memory import Release

_LEAST_RELEASED = 8 * MIB

_failures: dict[InteractiveShell, list[BaseException]] = {}
"""For each shell, the errors whose frames will be released once their memory matters."""


class _Interrupt(ast.NodeTransformer):
    """Makes a cell raise KeyboardInterrupt. IPython ignores one that is raised before the cell starts."""

    def visit(self, node: ast.AST) -> ast.Module:
        return ast.parse("raise KeyboardInterrupt")


class _Keeper:
    """Follows one shell's cells, and decides when to release the frames in `failures`."""

    def __init__(self, shell: InteractiveShell, settings: TorchDebug, failures: list[BaseException]) -> None:
        self._shell = shell
        self._settings = settings
        self._failures = failures
        self._interrupt = _Interrupt()
        self._is_working = False
        """Whether the running cell does more than look."""
        self._saved: SavedLastError | None = None
        """While a cell only looks: the last error, to put back if that cell fails."""

    def before_cell(self, info: ExecutionInfo) -> None:
        if not self._settings.release_frames:
            self._failures.clear()
        if not self._failures or _is_inside_a_cell():
            return
        cell = info.raw_cell or ""
        # An editor's own requests, such as VS Code's completions, are executions without history.
        is_an_editors = hasattr(self._shell, "kernel") and not info.store_history
        if is_an_editors or only_looks(cell, self._shell):
            self._saved = SavedLastError()
            return
        self._is_working = True
        try:
            self._release_if_large(replaced_by(cell, self._shell))
        except KeyboardInterrupt:
            self._shell.ast_transformers.append(self._interrupt)

    def after_cell(self, result: ExecutionResult | None) -> None:
        if self._interrupt in self._shell.ast_transformers:
            self._shell.ast_transformers.remove(self._interrupt)
        if _is_inside_a_cell():
            return
        raised = result.error_in_exec if result else None
        if self._saved is not None:
            self._after_looking(self._saved, raised)
        elif self._settings.release_frames:
            self._after_working(raised)
        self._saved = None
        self._is_working = False

    def _after_looking(self, saved: SavedLastError, raised: BaseException | None) -> None:
        if not self._failures:  # %memory --release has run.
            return
        _add(self._failures, raised)  # Its own frames can hold the same tensors.
        is_a_replayed_step = raised is not None and RunContext.of(raised) is not None
        if not is_a_replayed_step:
            saved.restore()

    def _after_working(self, raised: BaseException | None) -> None:
        shown = getattr(sys, "last_value", None)  # %run shows an error and does not raise it.
        if any(shown is known for known in self._failures):
            if self._is_working:
                self._release_if_large()
            return
        self._failures.clear()
        for error in (raised, shown):
            if error is not None and should_release(error):
                _add(self._failures, error)

    def _release_if_large(self, replaced: Collection[str] = ()) -> None:
        try:
            size = held_only_by(self._failures, self._shell.user_ns, replaced)
            if size is None or size >= _LEAST_RELEASED or _has_workers():
                print(f"torchdebug: {_release(self._shell, outputs=False)}")
        except Exception as error:
            self._failures.clear()
            print(f"torchdebug could not release the failed cell's frames: {error!r}")


def install(shell: InteractiveShell, settings: TorchDebug, undo: ExitStack) -> None:
    _failures[shell] = []
    undo.callback(_failures.pop, shell)
    keeper = _Keeper(shell, settings, _failures[shell])
    for event, callback in (("pre_run_cell", keeper.before_cell), ("post_run_cell", keeper.after_cell)):
        shell.events.register(event, callback)
        undo.callback(shell.events.unregister, event, callback)


def release_now(shell: InteractiveShell) -> "Release":
    """Release the last error's frames, whatever its kind, and tensors that only the output cache holds."""
    _add(_failures[shell], getattr(sys, "last_value", None))
    return _release(shell, outputs=True)


def release_last_error(shell: InteractiveShell) -> None:
    """Release an earlier cell's failed frames. A run calls this when it is out of memory."""
    if shell in _failures and getattr(sys, "last_value", None) is not None:
        _add(_failures[shell], sys.last_value)
        _drop_frames(shell)


def _add(failures: list[BaseException], error: object) -> None:
    if isinstance(error, BaseException) and all(error is not known for known in failures):
        failures.append(error)


def _has_workers() -> bool:
    """A loader's workers live as long as the frame that iterates over it, and each has memory of its own."""
    return any(child.daemon for child in multiprocessing.active_children())


def _is_inside_a_cell() -> bool:
    """Return whether another cell is running, as when a magic or a debugger's prompt runs one of its own."""
    return any(frame.f_code is InteractiveShell.run_code.__code__ for frame, _ in traceback.walk_stack(None))


def _release(shell: InteractiveShell, outputs: bool) -> "Release":
    from torchdebug.memory.reset import release

    def drop() -> list[str]:
        dropped = _drop_frames(shell)
        return dropped + _drop_outputs(shell) if outputs else dropped

    return release(drop, shell.user_ns)


def _drop_frames(shell: InteractiveShell) -> list[str]:
    from torchdebug.shell.session import remember_frames

    failures = _failures[shell]
    if not failures:
        return []
    try:
        # The one remembered last is what %debug_shell shows from now on.
        for error in sorted(failures, key=lambda error: error is getattr(sys, "last_value", None)):
            remember_frames(error)
    finally:
        while failures:
            clear_frames(failures.pop())
        forget_last_error(shell)
    return ["the failed cell's frames"]


def _drop_outputs(shell: InteractiveShell) -> list[str]:
    from torchdebug.memory.reset import outputs_holding_tensors

    names = outputs_holding_tensors(shell.user_ns)
    numbers = [number for number in shell.user_ns["_oh"] if f"Out[{number}]" in names]
    forget_outputs(shell, numbers)
    return [f"Out[{number}]" for number in numbers]

"""After running out of memory, keep the frames for a post-mortem, and release them when the user moves on."""

import ast
import re
import sys
import traceback
from contextlib import ExitStack
from typing import TYPE_CHECKING

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell

from torchdebug.memory.failures import clear_frames, should_release
from torchdebug.notebook.settings import TorchDebug
from torchdebug.shell.ipython_private import forget_last_error, forget_outputs

if TYPE_CHECKING:
    from torchdebug.reports.memory import Release

_COMMANDS = ("debug", "debug_shell", "replay", "memory", "tb")
_DEBUGGING_LINE = re.compile(
    rf"(\w+\s*=\s*)?%({'|'.join(_COMMANDS)})\b.*|%config\s+TorchDebug\b.*|(\w+\.)?post_mortem\(.*"
)

_failures: dict[InteractiveShell, list[BaseException]] = {}
"""For each shell, the errors whose frames will be released before its next ordinary cell."""


class _Interrupt(ast.NodeTransformer):
    """Makes a cell raise KeyboardInterrupt. IPython ignores one that is raised before the cell starts."""

    def visit(self, node: ast.AST) -> ast.Module:
        return ast.parse("raise KeyboardInterrupt")


def install(shell: InteractiveShell, settings: TorchDebug, undo: ExitStack) -> None:
    failures = _failures[shell] = []
    undo.callback(_failures.pop, shell)
    interrupt = _Interrupt()

    def after_cell(result: ExecutionResult | None) -> None:
        if interrupt in shell.ast_transformers:
            shell.ast_transformers.remove(interrupt)
        if not settings.release_frames:
            return
        raised = result.error_in_exec if result else None
        # A debugging command that fails can hold the same tensors in its own frames.
        if raised is not None and (failures or should_release(raised)):
            _add(failures, raised)
        # %run shows an error and does not raise it.
        shown = getattr(sys, "last_value", None)
        if shown is not None and should_release(shown):
            _add(failures, shown)

    def before_cell(info: ExecutionInfo) -> None:
        if not settings.release_frames:
            failures.clear()
        # An editor's own requests, such as VS Code's completions, are executions without history.
        if hasattr(shell, "kernel") and not info.store_history:
            return
        if not failures or _is_inside_a_cell() or is_debugging(info.raw_cell or "", shell):
            return
        try:
            print(f"torchdebug: {_release(shell, outputs=False)}")
        except KeyboardInterrupt:
            shell.ast_transformers.append(interrupt)
        except Exception as error:
            failures.clear()
            print(f"torchdebug could not release the failed cell's frames: {error!r}")

    for event, callback in (("pre_run_cell", before_cell), ("post_run_cell", after_cell)):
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


def is_debugging(cell: str, shell: InteractiveShell) -> bool:
    """Whether the cell does nothing but look at the failure."""
    lines = [line for line in map(str.strip, cell.splitlines()) if line and not line.startswith("#")]
    first = lines[0].split()[0] if lines else ""
    is_automagic = shell.automagic and len(lines) == 1 and first not in shell.user_ns
    if is_automagic and first in _COMMANDS and not re.match(r"\w+\s*[=,]", lines[0]):
        return True
    return first == "%%debug_shell" or all(map(_DEBUGGING_LINE.fullmatch, lines))


def _add(failures: list[BaseException], error: object) -> None:
    if isinstance(error, BaseException) and all(error is not known for known in failures):
        failures.append(error)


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

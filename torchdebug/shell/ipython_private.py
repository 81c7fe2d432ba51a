"""Every use of the private or version-dependent parts of IPython and ipykernel."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from torchdebug.shell.last_error import clear_record

_RECENT = ("_", "__", "___")


def accepts_input(kernel: object) -> bool:
    """Return whether the front end answers `input()`, which nbclient and papermill do not."""
    return bool(getattr(kernel, "_allow_stdin", True))


def drop_frames_held_by(shell: Any) -> None:
    """Clear a terminal shell's tracebacks. IPython 7 never frees it, so they would pin tensors."""
    shell.InteractiveTB.tb = None
    if getattr(shell, "pt_app", None) is not None:
        shell.pt_app.app.key_processor = None  # Its cancelled timer keeps a traceback.


@contextmanager
def singleton_set_aside() -> Iterator[None]:
    """Let a second shell become the one that `get_ipython()` returns, and then put the first one back."""
    outer = InteractiveShell.instance() if InteractiveShell.initialized() else None
    if outer is not None:
        type(outer).clear_instance()
    try:
        yield
    finally:
        if InteractiveShell.initialized():
            type(InteractiveShell.instance()).clear_instance()
        if outer is not None:
            for kind in type(outer)._walk_mro():
                kind._instance = outer  # type: ignore[assignment]


def forget_last_error(shell: InteractiveShell) -> None:
    clear_record()
    # The debugger that %debug leaves behind keeps its stack. IPython makes another when it needs one.
    vars(shell.InteractiveTB).update(tb=None, pdb=None)
    shell.last_execution_result = None


def forget_outputs(shell: InteractiveShell, numbers: Collection[int]) -> None:
    """Remove `Out[n]`, and its other names unless the user has since put something else there."""
    outputs = shell.user_ns["_oh"]
    for number in numbers:
        value = outputs.pop(number)
        for namespace in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook)):
            if namespace.get(f"_{number}") is value:
                del namespace[f"_{number}"]
            # IPython stops updating these if they are missing or differ from its own record of them.
            namespace.update({name: "" for name in _RECENT if namespace.get(name) is value})
        if shell.last_execution_result is not None and shell.last_execution_result.result is value:
            shell.last_execution_result = None

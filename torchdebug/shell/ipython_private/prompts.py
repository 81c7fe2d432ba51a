"""What a prompt needs to know about the shell around it, and to change in it for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.interactiveshell import InteractiveShell


def accepts_input(kernel: object) -> bool:
    """False under nbclient and papermill. The public way to learn it is to ask and fail."""
    return bool(getattr(kernel, "_allow_stdin", True))


def drop_frames_held_by(shell: Any) -> None:
    """IPython 7's terminal shell is never freed, and would pin the locals of the function that opened it."""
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

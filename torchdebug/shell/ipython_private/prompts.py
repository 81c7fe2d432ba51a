"""What a prompt needs to know about the shell around it, and to change in it for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

from IPython.core.interactiveshell import InteractiveShell


def accepts_input(kernel: object) -> bool:
    """False under nbclient and papermill. The public way to learn it is to ask and fail."""
    return bool(getattr(kernel, "_allow_stdin", True))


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

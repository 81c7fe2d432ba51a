"""Completing a frame's names in the cells that run in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

if TYPE_CHECKING:
    from torchdebug.shell.scope import Scope


@contextmanager
def completing_cells(
    shell: InteractiveShell, magic: str, scope_for: Callable[[str], "Scope | None"]
) -> Iterator[None]:
    """Complete the body of a `magic` cell in the scope that the rest of its first line names.

    IPython's own hooks see only the line with the cursor, so this wraps the completer's entry point.
    """
    completer: Any = shell.Completer
    previous, original = vars(completer).get("completions"), completer.completions
    is_active = True

    def completions(text: str, offset: int) -> Iterator[Any]:
        line, newline, body = text.lstrip().partition("\n")
        start = len(text) - len(body)
        scope = None
        if is_active and newline and offset >= start and line.split()[0] == magic:
            with suppress(UsageError, LookupError):
                scope = scope_for(line.removeprefix(magic))
        if scope is None:
            yield from original(text, offset)
            return
        with scope.completing(shell):
            found = list(original("\n".rjust(start, "#") + body, offset))
        yield from found

    completer.completions = completions
    try:
        yield
    finally:
        is_active = False  # Someone may have wrapped it in turn, and then it has to stay.
        if completer.completions is completions:
            del completer.completions
            if previous is not None:
                completer.completions = previous

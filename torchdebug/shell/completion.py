"""Completing a frame's names in the cells that run in it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from torchdebug._util.patching import wrapped

if TYPE_CHECKING:
    from torchdebug.shell.scope import Scope


def completing_cells(
    shell: InteractiveShell, magic: str, scope_for: Callable[[str], "Scope | None"]
) -> AbstractContextManager[None]:
    """Complete the body of a `magic` cell in the scope that the rest of its first line names.

    IPython's own hooks see only the line with the cursor, so this wraps the completer's entry point.
    """

    def completions(original: Any, text: str, offset: int) -> Iterator[Any]:
        line, newline, body = text.lstrip().partition("\n")
        start = len(text) - len(body)
        scope = None
        if newline and offset >= start and line.split()[0] == magic:
            with suppress(UsageError, LookupError):
                scope = scope_for(line.removeprefix(magic))
        if scope is None:
            yield from original(text, offset)
            return
        with scope.completing(shell):
            # A comment of the same length takes the place of the first line, so offsets stay as they are.
            found = list(original("#" * (start - 1) + "\n" + body, offset))
        yield from found

    return wrapped(shell.Completer, "completions", completions)

"""A prompt on the variables of a running program."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

from IPython.core.getipython import get_ipython

from torchdebug._util.interpreter import is_function, own_variables, short_name
from torchdebug.reports.parts import Heading, Part, Text
from torchdebug.shell.namespace import Namespace
from torchdebug.shell.opening import open_prompt
from torchdebug.shell.prompt import Conversation, show
from torchdebug.shell.scope import Scope
from torchdebug.watched.baseline import Baseline

_ONLY_A_COPY = (
    "The function does not see this assignment, because locals() is only a copy. "
    "To change its variables, call debug_shell() with no arguments."
)


class CellStopped(BaseException):
    """Ends a cell. Like SystemExit it passes `except Exception`, but IPython adds no warning to it."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


class _RunningConversation(Conversation):
    """A prompt in a running program, which the command `stop` ends."""

    is_stopped = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Afterwards put back what looking changes, and say what else has changed."""
        baseline = Baseline({name: value for name, value in self.scope.names.items() if name[:1] != "_"})
        yield
        changes = baseline.restore()
        if changes:
            show(Text(changes))

    def banner(self) -> list[Part]:
        stop = "%stop" if "stop" in self.scope.names else "stop"
        return [
            *super().banner(),
            Text(f"After exit the program goes on. To end it, as in a loop, type {stop}."),
        ]

    def obey(self, line: str) -> bool:
        if line.strip() == "%stop" or (line.strip() == "stop" and "stop" not in self.scope.names):
            self.is_stopped = True
            self.is_over = True
            return True
        return super().obey(line)


def debug_shell(
    user_ns: Mapping[str, Any] | FrameType | None = None,
    user_global_ns: Mapping[str, Any] | None = None,
    exit_afterwards: bool = False,
) -> None:
    """Show a typed table of the variables, and open a prompt on them.

    A terminal gets a full IPython, and a notebook an input box. Where no one can answer, the table is printed
    and the program goes on. Under torch.distributed the prompt opens on one rank while the others wait.

    Args:
        user_ns: The variables to list; assignments reach them. By default, those of the calling frame.
        user_global_ns: Further names that the prompt sees. By default, the caller's globals.
        exit_afterwards: On leaving, end the script with status 1; in IPython or a notebook, stop the cell.
    """
    __tracebackhide__ = True
    caller = sys._getframe(1)
    source = caller if user_ns is None else user_ns
    if user_global_ns is None:
        user_global_ns = (source if isinstance(source, FrameType) else caller).f_globals
    title = "Debug shell"
    if isinstance(source, FrameType) and source.f_code.co_name != "<module>":
        title += f" in {short_name(source.f_code)}, line {source.f_lineno}"
    opening = [Heading(title), *Namespace(source).parts()]
    is_copy = type(source) is dict and is_function(caller.f_code) and set(source) <= own_variables(caller)
    scope = Scope([source, user_global_ns], write_back=True, warning=_ONLY_A_COPY if is_copy else "")
    conversation = _RunningConversation(scope)
    try:
        open_prompt(conversation, opening)
    finally:
        scope.leave()
    if exit_afterwards or conversation.is_stopped:
        if get_ipython() is None:
            sys.exit(1)
        reason = ", as exit_afterwards asked" if exit_afterwards else ""
        raise CellStopped(f"debug_shell stopped the cell{reason}.")

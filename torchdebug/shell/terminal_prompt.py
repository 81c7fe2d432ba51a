"""The prompt in a terminal: a full IPython that leaves no trace, even inside another one."""

import asyncio
import atexit
import builtins
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

from IPython.terminal.interactiveshell import TerminalInteractiveShell
from IPython.terminal.ipapp import load_default_config
from traitlets.config import Config

from torchdebug.reports.parts import Part
from torchdebug.shell.ipython_private import drop_frames_held_by, singleton_set_aside
from torchdebug.shell.prompt import Conversation, is_terminal, show


def run(conversation: Conversation, opening: list[Part]) -> None:
    with ExitStack() as stack:
        is_simple = not is_terminal(sys.stdout) or _loop_is_running()
        if not is_terminal(sys.stdout):
            stack.enter_context(redirect_stdout(sys.stderr))
        shell = stack.enter_context(_fresh_shell(is_simple))
        _explain_errors(shell, weakref.proxy(conversation))  # IPython 7 never frees its shell.
        show(*opening, *conversation.banner())
        while not conversation.is_over:
            print()
            try:
                with conversation.scope.completing(shell):
                    cell = shell.prompt_for_code()
            except EOFError:
                return
            except KeyboardInterrupt:
                continue
            if cell.strip() and not conversation.obey(cell):
                with conversation.scope.entered(shell):
                    shell.run_cell(cell, store_history=True)
                conversation.is_over = not shell.keep_running


@contextmanager
def _fresh_shell(is_simple: bool) -> Iterator[TerminalInteractiveShell]:
    config = load_default_config()
    config.merge(Config({"HistoryManager": {"hist_file": ":memory:"}}))
    settings = {"simple_prompt": True} if is_simple else {}
    with (
        singleton_set_aside(),
        _restored(vars(sys), "excepthook", "displayhook", "ps1", "ps2", "ps3", "stdout", "stderr"),
        _restored(vars(builtins), "__IPYTHON__", "display", "_"),
    ):
        with _restored(sys.modules, "__main__"):  # At once, so that the script's classes still pickle.
            shell = TerminalInteractiveShell.instance(config=config, term_title=False, **settings)
        atexit.unregister(shell.atexit_operations)
        try:
            yield shell
        finally:
            drop_frames_held_by(shell)
            shell.atexit_operations()  # Empties Out, which would pin every tensor that was looked at.


def _explain_errors(shell: TerminalInteractiveShell, conversation: Conversation) -> None:
    def show_error(shell: Any, kind: Any, error: Exception, trace: Any, tb_offset: int | None = None) -> None:
        if conversation.explain(error):
            sys.last_type = kind
            sys.last_value = error
            sys.last_traceback = trace
            shell.InteractiveTB.tb = trace  # Where %debug looks.
        else:
            shell.showtraceback((kind, error, trace), tb_offset=tb_offset)

    shell.set_custom_exc((Exception,), show_error)


@contextmanager
def _restored(namespace: dict[str, Any], *names: str) -> Iterator[None]:
    """Afterwards, put these entries of `namespace` back as they were, or remove those that were missing."""
    saved = {name: namespace[name] for name in names if name in namespace}
    try:
        yield
    finally:
        for name in set(names) - set(saved):
            namespace.pop(name, None)
        namespace.update(saved)


def _loop_is_running() -> bool:
    """Return whether an asyncio loop is running. IPython's full prompt cannot start its own inside one."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True

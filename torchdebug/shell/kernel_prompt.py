"""The prompt in a kernel: `input()` over the stdin channel, with rich output."""

import sys
import traceback

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from torchdebug.reports.parts import Part
from torchdebug.shell.prompt import Conversation, show
from torchdebug.shell.scope import run_in_scope


def run(conversation: Conversation, opening: list[Part]) -> None:
    shell = InteractiveShell.instance()
    show(*opening, *conversation.banner())
    # The kernel's own exit would shut it down, however the call is written.
    exits = {name: shell.user_ns_hidden[name] for name in ("exit", "quit") if name in shell.user_ns_hidden}
    shell.user_ns_hidden.update(dict.fromkeys(exits, sys.exit))
    try:
        while not conversation.is_over:
            cell = _read(shell)
            if cell.strip() and not conversation.obey(cell):
                _run(shell, conversation, cell)
    except (EOFError, SystemExit):
        pass
    finally:
        shell.user_ns_hidden.update(exits)


def _read(shell: InteractiveShell) -> str:
    lines = [input("debug> ")]
    while lines[-1].strip() and shell.check_complete("\n".join(lines))[0] == "incomplete":
        lines.append(input("  ...> "))
    return "\n".join(lines)


def _run(shell: InteractiveShell, conversation: Conversation, cell: str) -> None:
    try:
        if (value := run_in_scope(shell, conversation.scope, cell)) is not None:
            display(value)
    except UsageError as error:
        shell.show_usage_error(error)
    except (Exception, KeyboardInterrupt) as error:
        # As text: an error output would mark the whole cell as failed.
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_globals is not conversation.scope.names:
            trace = trace.tb_next
        if not conversation.explain(error.with_traceback(trace)):
            traceback.print_exception(error)
    shell.events.trigger("post_execute")  # This is when matplotlib shows its figures.
    assert shell.payload_manager is not None
    # A page would only open once the whole cell is over.
    for payload in shell.payload_manager.read_payload():
        if payload.get("source") == "page":
            display(payload["data"], raw=True)
    shell.payload_manager.clear_payload()
    sys.stdout.flush()
    sys.stderr.flush()

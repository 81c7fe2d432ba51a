"""The places where IPython keeps a failed cell's frames and earlier cells' results."""

from collections.abc import Collection

from IPython.core.interactiveshell import InteractiveShell

from torchdebug.shell.last_error import clear_record

_RECENT = ("_", "__", "___")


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

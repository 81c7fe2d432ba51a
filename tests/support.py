"""Real shells and kernels for the tests."""

import atexit
import builtins
import re
import sys
import textwrap
import weakref
from dataclasses import dataclass

import nbformat
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from nbclient import NotebookClient

from torchdebug.shell.ipython_private import forget_last_error

ANSI = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")
MAIN = sys.modules["__main__"]

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


@dataclass
class Cell:
    text: str
    """What was printed, without colours."""
    value: object
    error: BaseException | None


class Notebook:
    """Runs cells in a shell of this process. `notebook["x"]` is the variable `x`."""

    def __init__(self, shell, capsys):
        # Each search for leaks starts from the test's variables, and capsys leads to all of pytest's objects.
        self.shell, self.capsys = shell, weakref.proxy(capsys)

    def __getitem__(self, name):
        return self.shell.user_ns[name]

    def attempt(self, source):
        """Run a cell that may fail."""
        self.capsys.readouterr()
        result = self.shell.run_cell(textwrap.dedent(source).lstrip("\n"), store_history=True)
        out, err = self.capsys.readouterr()
        return Cell(ANSI.sub("", out + err), result.result, result.error_before_exec or result.error_in_exec)

    def run(self, source):
        """Run a cell that must succeed."""
        cell = self.attempt(source)
        assert cell.error is None, cell.text
        return cell

    @staticmethod
    def close(shell):
        atexit.unregister(shell.atexit_operations)
        # Something in IPython 7 outlives the shell, and its outputs would count in later tests' memory.
        shell.displayhook.flush()
        forget_last_error(shell)  # Its frames can hold a loader's workers.
        shell.user_ns_hidden.clear()
        shell.user_ns.clear()
        InteractiveShell.clear_instance()
        sys.modules["__main__"] = MAIN
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)
        vars(builtins).pop("get_ipython", None)


def run_in_kernel(*sources):
    """Execute cells in a real kernel with no stdin, errors allowed, and return the executed cells."""
    cells = [nbformat.v4.new_code_cell(textwrap.dedent(source).strip()) for source in sources]
    document = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(document, timeout=300, allow_errors=True, kernel_name="python3").execute()
    return document.cells


def text_of(cell):
    """All the text in an executed cell's outputs."""
    pieces = []
    for output in cell.outputs:
        pieces += [
            output.get("text", ""),
            *output.get("traceback", []),
            output.get("data", {}).get("text/plain", ""),
        ]
    return ANSI.sub("", "\n".join(filter(None, pieces)))

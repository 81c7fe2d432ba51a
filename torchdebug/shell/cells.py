"""Running a cell's text in a scope, and leaving it to the caller to show the result or the error."""

import ast
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from torchdebug.shell.scope import Scope


def run_in_scope(shell: InteractiveShell, scope: Scope, cell: str, *, first_line: int = 1) -> Any:
    """Return the value of the last expression, or None if there is none or it ends with a semicolon."""
    __tracebackhide__ = True
    with scope.entered(shell):
        # IPython drops blank lines from the top of a cell, which would shift the numbers of the rest.
        dropped = cell[: len(cell) - len(cell.lstrip())].count("\n")
        source = "\n" * (first_line - 1 + dropped) + shell.transform_cell(cell)
        running = shell.displayhook.exec_result
        number = running.execution_count if running and running.execution_count else shell.execution_count
        filename = shell.compile.cache(source, number, raw_code=f"# debug_shell {number}\n{source}")
        tree = shell.transform_ast(shell.compile.ast_parse(source, filename))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(shell.compile(tree, filename, "exec"), scope.names, scope.as_locals())
        if last is None:
            return None
        expression: Any = ast.Expression(last.value)
        value = eval(shell.compile(expression, filename, "eval"), scope.names, scope.as_locals())
        rest = source.split("\n")[last.end_lineno - 1].encode()[last.end_col_offset :]
        return None if rest.lstrip().startswith(b";") else value

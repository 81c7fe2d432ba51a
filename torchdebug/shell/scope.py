"""Running code that is typed at a debug prompt, on the variables of a frame or a mapping.

Locals and globals are merged into one dictionary, so that lambdas and comprehensions see them all.
"""

import ast
import builtins
import gc
from collections import UserDict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from torchdebug._util.interpreter import own_variables
from torchdebug.shell import sources
from torchdebug.shell.helpers import Helpers

_ABSENT = object()
_ESSENTIAL = ("__builtins__", "__name__")


class _WriteThrough(UserDict[str, Any]):
    """The locals of typed code. They pass each assignment on at once, so that the next call sees it."""

    def __init__(self, names: dict[str, Any], push: Callable[[str], None]) -> None:
        self.data = names
        self._push = push

    def __setitem__(self, name: str, value: Any) -> None:
        self.data[name] = value
        self._push(name)


class Scope:
    """The namespace in which code typed at a debug prompt runs.

    It merges `layers`, such as a frame's locals and globals, and the first layer that has a name wins. With
    `write_back`, an assignment goes to the layer that the name came from, and a new name to the first.
    Without it, assignments stay in the scope. `warning` is printed once, when a name of the first layer is
    assigned.
    """

    def __init__(self, layers: Sequence[object], *, write_back: bool, warning: str = "") -> None:
        self._warning = warning
        self._layers = layers
        self._write_back = write_back
        self._module = ModuleType("__main__")
        self.names: dict[str, Any] = vars(self._module)
        self.names["__builtins__"] = builtins
        self._pulled: dict[str, object] = dict(self.names)
        """Each value as it came from its layer. Where `names` differs, typed code has assigned it."""
        self._homes: dict[str, object] = {}
        """The layer that each name came from."""
        self._refused: set[str] = set()  # The names that we have already said cannot be assigned.
        self.pull()
        self.helpers_name = "debug"
        while self.helpers_name in self.names:
            self.helpers_name += "_"
        helpers = Helpers(self._own_variables, self.helpers_name)
        self.names[self.helpers_name] = self._pulled[self.helpers_name] = helpers

    @contextmanager
    def entered(self, shell: InteractiveShell) -> Iterator[None]:
        """Make this the shell's namespace, so that magics, `name?` and `!echo {name}` see it too."""
        self.pull()
        hidden = shell.user_ns_hidden
        lent = {name: value for name, value in hidden.items() if name not in self.names}
        self.names.update(lent)
        outer = shell.user_module, shell.user_ns
        shell.user_module = self._module
        shell.user_ns = self.names
        try:
            with self.completing(shell):
                yield
        finally:
            shell.user_module, shell.user_ns = outer
            self._return_lent(lent)
            self._return_lent(hidden)
            if self._write_back:
                self._push()

    @contextmanager
    def completing(self, shell: InteractiveShell) -> Iterator[None]:
        completer = shell.Completer
        outer = completer.namespace, completer.global_namespace
        completer.namespace = completer.global_namespace = self.names
        try:
            yield
        finally:
            completer.namespace, completer.global_namespace = outer

    def as_locals(self) -> MutableMapping[str, Any]:
        """Return the mapping to use as the locals of code whose globals are `names`."""
        return _WriteThrough(self.names, self._push) if self._write_back else self.names

    def pull(self) -> None:
        """Take in what has changed in the layers, except under names that were assigned here."""
        latest = {}
        homes = {}
        for layer in reversed(self._layers):
            variables = {name: value for name, value in sources.read(layer).items() if type(name) is str}
            latest.update(variables)
            homes.update(dict.fromkeys(variables, layer))
        # Typed code is the user's own, even in a frame of torch's. IPython 7 names a frame by `__file__`.
        latest.pop("__name__", None)
        if not self._write_back:
            latest.pop("__file__", None)
        for name in self._homes.keys() - homes.keys():
            if not self._was_assigned(name):
                self.names.pop(name, None)
            self._pulled.pop(name, None)
        for name, value in latest.items():
            if not self._was_assigned(name):
                self.names[name] = self._pulled[name] = value
        self._homes = homes

    def close(self) -> None:
        """Let go of every value, even where a traceback or a function still refers to `names`."""
        self._layers = ()
        for held in (self.names, self._pulled, self._homes):
            held.clear()

    def leave(self) -> None:
        """Let go of every value, except those that a function defined here, such as a hook, refers to."""
        functions = [each for each in gc.get_referrers(self.names) if type(each) is FunctionType]
        used = {name for function in functions for name in _names_in(function.__code__)} - {self.helpers_name}
        kept = {name: value for name, value in self.names.items() if name in used or name in _ESSENTIAL}
        self.close()
        self.names.update(kept)

    def _was_assigned(self, name: str) -> bool:
        """Return whether typed code has set or deleted `name` since it was last in step with its layer."""
        return self.names.get(name, _ABSENT) is not self._pulled.get(name, _ABSENT)

    def _own_variables(self) -> dict[str, object]:
        """Return the variables of the first layer, and those that were assigned here."""
        return {
            name: value
            for name, value in sources.read(self.names).items()
            if self._homes.get(name) is self._layers[0] or self._was_assigned(name)
        }

    def _return_lent(self, lent: dict[str, Any]) -> None:
        """Take out the shell's own names, such as `Out` and `_`, and put back any that they covered."""
        for name, value in lent.items():
            if self.names.get(name, _ABSENT) is value:
                del self.names[name]
                if name in self._pulled:
                    self.names[name] = self._pulled[name]

    def _push(self, *only: str) -> None:
        """Write what typed code has assigned or deleted back to the layers: all names, or `only` these."""
        first = self._layers[0]
        # A function's local belongs to its frame even while it is unbound, and a global has its name.
        local_names = own_variables(first) if isinstance(first, FrameType) else set()
        for name in only or {**self._pulled, **self.names}:
            if not self._was_assigned(name) or name.startswith("__"):
                continue
            home = first if name in local_names else self._homes.get(name, first)
            if self._warning and self._homes.get(name) is first:
                print(self._warning)
                self._warning = ""
            try:
                if name in self.names:
                    sources.assign(home, name, self.names[name])
                elif name in self._homes:
                    sources.delete(home, name)
            except (TypeError, AttributeError, KeyError):
                if name in self._homes and name not in self._refused:
                    self._refused.add(name)
                    print(f"{name} cannot be assigned where it came from; it changed in this shell alone.")
                continue
            self._pulled.pop(name, None)
            if name in self.names:
                self._pulled[name] = self.names[name]


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def run_in_scope(shell: InteractiveShell, scope: Scope, cell: str, *, first_line: int = 1) -> Any:
    """Run a cell, and return the value of its last expression, unless a semicolon follows that."""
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

"""Seeing every operation of this process, beneath any other dispatch mode."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from torchdebug._torch_private.compiler import never_compiled
from torchdebug._torch_private.dispatch import OperationMode, put_at_bottom, take_out

_Run: TypeAlias = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


class _Watcher(OperationMode):
    def __init__(self, run: _Run) -> None:
        super().__init__()
        self._run = run

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})


@contextmanager
def watching(run: _Run) -> Iterator[None]:
    """Inside the block, `run(operation, args, kwargs)` is called in place of each operation."""
    put_at_bottom(watcher := _Watcher(run))
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)
        take_out(watcher)


def _leave_child_alone() -> None:
    """A DataLoader's forked worker would inherit the watchers."""
    for watcher in _watchers:
        take_out(watcher)


_watchers: list[_Watcher] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_child_alone)

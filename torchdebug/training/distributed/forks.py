"""Keeping a forked worker free of this process's handling of SIGTERM, so that `terminate()` ends it."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache


class _Forking(threading.local):
    is_blocking = False


_forking = _Forking()
_undos: list[Callable[[], None]] = []


@contextmanager
def undone_in_forks(undo: Callable[[], None]) -> Iterator[None]:
    """A process that is forked inside the block calls `undo` before SIGTERM can reach it."""
    _watch_forks()
    _undos.append(undo)
    try:
        yield
    finally:
        _undos.remove(undo)


@cache  # These hooks cannot be removed. Outside the block they do nothing.
def _watch_forks() -> None:
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_undo)


def _block() -> None:
    if _undos:
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        _forking.is_blocking = signal.SIGTERM not in blocked


def _unblock() -> None:
    if _forking.is_blocking:
        _forking.is_blocking = False
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _undo() -> None:
    try:
        for undo in _undos[::-1]:
            undo()
    finally:
        _unblock()

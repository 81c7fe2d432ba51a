"""Torchrun answers one rank's death with SIGTERM to the rest, before they could say who died."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import psutil

from torchdebug._exceptions import PeerFailedError
from torchdebug.errors.wrapping import wrapped
from torchdebug.training.distributed.board import Board

# Torchrun looks at its ranks ten times a second.
_LAUNCHER_SECONDS = 2
# From the signal to the end of the process, even if the user's code catches the error.
_GRACE_SECONDS = 10
_POLL_SECONDS = 0.01

_handler = partial(signal.getsignal, signal.SIGTERM)
"""Bound before any disguise, so it tells the truth."""


class Termination:
    """Turns SIGTERM into an error if another rank has failed. If none has, the signal ends this one as usual.

    A handler of the user's own is left in charge.
    """

    def __init__(self, board: Board, part: Callable[[], None]) -> None:
        """`part` is called before this rank is ended for no other's fault."""
        self._board, self._part = board, part
        self._pid, self._launcher = os.getpid(), [socket.gethostname(), os.getppid()]
        self._is_held = self._has_come = self._is_overdue = False
        self._disguise = ExitStack()
        board.post("process", {"launcher": self._launcher, "pid": self._pid})
        if os.name == "posix" and _is_main_thread() and _handler() is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)
            for name in ("signal", "getsignal"):
                self._disguise.enter_context(wrapped(signal, name, self._as_default))

    def hold(self) -> None:
        """Until `close`, the signal is only noted."""
        self._is_held = True

    def await_launcher(self) -> None:
        """After a rank's death the signal is on its way. Taking it now leaves time to show the error."""
        deadline = time.monotonic() + _LAUNCHER_SECONDS
        while _handler() == self._handle and not self._has_come and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        self._disguise.close()
        self._is_held = False
        if _handler() == self._handle and _is_main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if self._has_come and not self._board.knows_fault:
                _die()

    def fault(self) -> PeerFailedError | None:
        """The one that has been posted, or else that of a rank whose process is gone."""
        board = self._board
        if (posted := board.fault()) is not None:
            return posted
        processes = board.collect("process", board.peers, 0).items()
        gone = [rank for rank, its in processes if its["launcher"] == self._launcher and _is_gone(its["pid"])]
        left = board.collect("left", gone, 0)  # Only now, as a rank may have left and gone meanwhile.
        return next((board.blame_gone(rank) for rank in gone if rank not in left), None)

    def _as_default(self, ask: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A later handler, such as Lightning's, calls the one that it replaced: it must not find ours."""
        found = ask(*args, **kwargs)
        return signal.SIG_DFL if found == self._handle else found

    def _handle(self, *_: object) -> None:
        if self._is_overdue or os.getpid() != self._pid:  # A forked worker inherits the handler.
            _die()
        if self._has_come:  # A scheduler signals every process, and torchrun passes its own on.
            return
        self._has_come = True
        # A DataLoader's workers got the signal too, and it would raise over them in the middle of this.
        signal.signal(signal.SIGCHLD, lambda *_: None)
        timer = threading.Timer(_GRACE_SECONDS, self._end_grace)
        timer.daemon = True
        timer.start()
        if self._is_held or self._board.knows_fault:  # This rank is raising already.
            return
        if (fault := self.fault()) is not None:
            raise fault
        for worker in multiprocessing.active_children():
            if worker.daemon:  # Forked, it keeps this rank's connections open.
                worker.terminate()
        self._part()
        _die()

    def _end_grace(self) -> None:
        self._is_overdue = True
        os.kill(self._pid, signal.SIGTERM)


def _die() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def _is_gone(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    return True


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

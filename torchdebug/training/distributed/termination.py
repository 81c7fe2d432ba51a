"""Torchrun answers one rank's death with SIGTERM to the rest, before they could say who died."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from torchdebug._exceptions import PeerFailedError
from torchdebug.training.distributed.board import Board

# Torchrun looks at its ranks ten times a second.
_LAUNCHER_SECONDS = 2
_POLL_SECONDS = 0.01


class Termination:
    """Turns SIGTERM into an error if another rank has failed. If none has, the signal ends this one as usual.

    A handler of the user's own is left in charge.
    """

    def __init__(self, board: Board, part: Callable[[], None]) -> None:
        """`part` is called before this rank is ended for no other's fault."""
        self._board, self._part = board, part
        self._pid, self._launcher = os.getpid(), [socket.gethostname(), os.getppid()]
        self._is_held = self._has_come = False
        board.post("process", {"launcher": self._launcher, "pid": self._pid})
        if _is_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)

    def hold(self) -> None:
        """Until `close`, the signal is only noted."""
        self._is_held = True

    def await_launcher(self) -> None:
        """After a rank's death the signal is on its way. Taking it now leaves time to show the error."""
        deadline = time.monotonic() + _LAUNCHER_SECONDS
        while self._is_in_charge() and not self._has_come and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        self._is_held = False
        if self._is_in_charge() and _is_main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if self._has_come and not self._board.knows_fault:
                _die()

    def fault(self) -> PeerFailedError | None:
        """The one that has been posted, or else that of a rank whose process is gone."""
        board = self._board
        if (posted := board.fault()) is not None:
            return posted
        left = board.collect("left", board.peers, 0)
        for rank, process in board.collect("process", board.peers, 0).items():
            if rank not in left and process["launcher"] == self._launcher and _is_gone(process["pid"]):
                return board.blame_gone(rank)
        return None

    def _is_in_charge(self) -> bool:
        return bool(signal.getsignal(signal.SIGTERM) == self._handle)

    def _handle(self, *_: object) -> None:
        if not self._is_in_charge():  # A later handler, such as Lightning's, passes the signal on.
            return
        if self._has_come or os.getpid() != self._pid:  # A second signal, or a forked worker's.
            _die()
        self._has_come = True
        if self._is_held or self._board.knows_fault:  # This rank is on its way out already.
            return
        if (fault := self.fault()) is not None:
            raise fault
        self._part()
        _die()


def _die() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def _is_gone(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    return True


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

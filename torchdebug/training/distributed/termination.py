"""Torchrun answers one rank's death with SIGTERM to the rest, before they could say who died.

If all ranks get the signal within two seconds, they end with no error and nobody is blamed. A rank that alone
gets it ends within seven seconds, and the others name it. One that is stuck in C++ or CUDA logs the other's
error and ends. `signal.getsignal` does not show our handler, and forked workers do not inherit it.

Limits:

- When a whole job is stopped, a rank that does not take the signal within two seconds sees only that the
  others are gone, and blames them. That is one with a handler of its own, or one that holds the interpreter's
  lock that long.
- A handler that is set through a `from signal import signal` made before the run is not seen. If it puts back
  the handler that it found, the rank may be ended.
- While asyncio handles signals, a rank that is stuck in C++ or CUDA lasts until torchrun's SIGKILL.
"""

import _thread
import ctypes
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import psutil

from torchdebug._util.exceptions import PeerFailedError
from torchdebug._util.patching import wrapped
from torchdebug.training.distributed.arrival import on_arrival
from torchdebug.training.distributed.forks import undone_in_forks
from torchdebug.training.distributed.rank_store import RankStore, wait_for

# Torchrun looks at its ranks ten times a second.
_LAUNCHER_SECONDS = 2
# From the signal to the end of the process, even if the user's code catches the error.
_GRACE_SECONDS = 10
_AGAIN_SECONDS = 0.05

_handler = partial(signal.getsignal, signal.SIGTERM)
"""Bound before any disguise, so it tells the truth."""


class Termination:
    """Turns SIGTERM into an error if another rank has failed. If none has, the signal ends this one as usual.

    A handler of the user's own is left in charge.
    """

    def __init__(self, store: RankStore, part: Callable[[], None]) -> None:
        """`part` is called before this rank is ended for no other's fault."""
        self._store = store
        self._part = part
        self._launcher = [socket.gethostname(), os.getppid()]
        self._is_held = False
        self._has_come = False
        self._responding = threading.RLock()
        self._untold: PeerFailedError | None = None
        """Another rank's fault, until the main thread has heard of it."""
        self._undo = ExitStack()
        self._listening = ExitStack()
        store.post("process", {"launcher": self._launcher, "pid": os.getpid()})
        if os.name == "posix" and _is_main_thread() and _handler() is signal.SIG_DFL:
            self._undo.enter_context(undone_in_forks(self._undo.close))
            self._undo.callback(self._stop_handling)
            signal.signal(signal.SIGTERM, self._handle)
            self._undo.enter_context(wrapped(signal, "getsignal", self._as_default))
            self._undo.enter_context(wrapped(signal, "signal", self._in_place_of_default))
            self._undo.enter_context(wrapped(sys, "unraisablehook", self._raise_again))
            self._undo.push(self._listening)
            self._listen()

    def hold(self) -> None:
        """Until `close`, the signal raises nothing."""
        self._is_held = True
        self._untold = None

    def await_launcher(self) -> None:
        """After a rank's death the signal is on its way. Taking it now leaves time to show the error."""
        wait_for(lambda: self._has_come or _handler() != self._handle, _LAUNCHER_SECONDS)

    def await_fault(self) -> PeerFailedError | None:
        """A dying process loses its connections a moment before it is seen to be gone."""
        return wait_for(self._fault, _LAUNCHER_SECONDS)

    def close(self) -> None:
        if _is_main_thread():
            self._undo.close()

    def _listen(self) -> None:
        """Only under our own handler, or a signal that another took could be heard once ours is back."""
        self._listening.close()
        if _handler() == self._handle:
            self._listening.enter_context(on_arrival(signal.SIGTERM, self._respond))

    def _stop_handling(self) -> None:
        if _handler() == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _fault(self) -> PeerFailedError | None:
        """The one that has been posted, or else that of a rank whose process is gone."""
        store = self._store
        if (posted := store.fault()) is not None:
            return posted
        processes = store.collect("process", store.peers, 0).items()
        gone = [rank for rank, its in processes if its["launcher"] == self._launcher and _is_gone(its["pid"])]
        left = store.collect("left", gone, 0)  # Only now, as a rank may have left and gone meanwhile.
        return next((store.blame_gone(rank) for rank in gone if rank not in left), None)

    def _as_default(self, ask: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A later handler, such as Lightning's, calls the one that it replaced: it must not find ours."""
        found = ask(*args, **kwargs)
        return signal.SIG_DFL if found == self._handle else found

    def _in_place_of_default(self, install: Callable[..., Any], signalnum: int, handler: object) -> Any:
        """Whoever puts back the handler that they found puts back ours."""
        if signalnum != signal.SIGTERM:
            return install(signalnum, handler)
        found = self._as_default(install, signalnum, self._handle if handler is signal.SIG_DFL else handler)
        self._listen()
        return found

    def _handle(self, *_: object) -> None:
        # A DataLoader's workers got the signal too, and it would raise over them in the middle of this.
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._respond()
        fault = self._untold
        self._untold = None
        if fault is not None and not self._is_held:
            raise fault

    def _raise_again(self, report: Callable[[Any], None], swallowed: Any) -> None:
        """The handler may have run in a finalizer, which no error can leave."""
        if not (self._has_come and isinstance(swallowed.exc_value, PeerFailedError)):
            report(swallowed)
            return
        self._untold = swallowed.exc_value.with_traceback(None)
        # Unlike a signal, this does nothing once the run is over.
        _later(_AGAIN_SECONDS, partial(_thread.interrupt_main, signal.SIGTERM))

    def _respond(self) -> None:
        """Returns only if another rank is at fault. The thread that hears second waits for the first."""
        with self._responding:
            # A scheduler signals every process, and torchrun passes its own on.
            if self._has_come or _handler() != self._handle:
                return
            self._has_come = True
            _later(_GRACE_SECONDS, self._end_grace)
            if self._store.known_fault:  # This rank is raising already.
                return
            if (fault := self._fault()) is not None:
                self._untold = fault
                return
            for worker in multiprocessing.active_children():
                if worker.daemon:  # Forked, it keeps this rank's connections open.
                    worker.terminate()
            self._part()
            _die()

    def _end_grace(self) -> None:
        if self._untold is not None:
            logging.getLogger("torchdebug").error(
                "Rank %d is stuck in a call of C++ or CUDA, and %s.", self._store.rank, self._untold
            )
        _die()


def _later(seconds: float, call: Callable[[], None]) -> None:
    timer = threading.Timer(seconds, call)
    timer.daemon = True
    timer.start()


def _die() -> None:
    # Unlike `signal.signal`, this works in any thread.
    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), ctypes.c_void_p(signal.SIG_DFL))
    signal.raise_signal(signal.SIGTERM)


def _is_gone(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    return True


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

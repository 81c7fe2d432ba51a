"""Hearing of a signal at once. Python's handlers wait until the main thread is out of C++ or CUDA."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchdebug._util.patching import wrapped

_NOWHERE = -1


@contextmanager
def on_arrival(number: int, call: Callable[[], None]) -> Iterator[None]:
    """`call` runs in a thread. It does not while asyncio or the like listens for signals."""
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    set_wakeup = signal.set_wakeup_fd
    ours = sender.fileno()

    def stand_in(original: Callable[..., int], descriptor: int, **options: Any) -> int:
        """Ours is there whenever no other is."""
        found = original(ours if descriptor == _NOWHERE else descriptor, **options)
        return _NOWHERE if found == ours else found

    if (theirs := set_wakeup(ours)) != _NOWHERE:
        set_wakeup(theirs)
    threading.Thread(target=_listen, args=(receiver, number, call), name="torchdebug", daemon=True).start()
    with sender, wrapped(signal, "set_wakeup_fd", stand_in):
        try:
            yield
        finally:
            if (current := set_wakeup(_NOWHERE)) != ours:
                set_wakeup(current)


def _listen(receiver: socket.socket, number: int, call: Callable[[], None]) -> None:
    with receiver:
        while heard := receiver.recv(1):
            if heard[0] == number:
                call()

"""Hearing of a signal at once. Python's handlers wait until the main thread is out of C++ or CUDA."""

import os
import signal
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_SENDER = struct.Struct("iII")
"""Its process, user and group."""


@contextmanager
def on_arrival(number: int, call: Callable[[], None]) -> Iterator[None]:
    """`call` runs in a thread. It never does off Linux, or if asyncio or the like listens for signals."""
    if not hasattr(socket, "SO_PASSCRED"):
        yield
        return
    receiver, sender = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    sender.setblocking(False)
    if (theirs := signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(theirs)
    threading.Thread(target=_listen, args=(receiver, number, call), name="torchdebug", daemon=True).start()
    with sender:
        try:
            yield
        finally:
            if (current := signal.set_wakeup_fd(-1)) != sender.fileno():
                signal.set_wakeup_fd(current)
            with suppress(OSError):
                sender.send(b"")  # Closing would not wake the thread.


def _listen(receiver: socket.socket, number: int, call: Callable[[], None]) -> None:
    with receiver:
        while True:
            heard, [(*_, credentials)], *_ = receiver.recvmsg(1, socket.CMSG_SPACE(_SENDER.size))
            if _SENDER.unpack(credentials)[0] != os.getpid():  # A forked worker writes here too.
                continue
            if not heard:
                return
            if heard[0] == number:
                call()

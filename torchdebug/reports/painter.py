"""Draws a run's picture in another process, since a picture takes longer than training can spare."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from torchdebug.reports.run import RunReport


class Painter:
    """Sends reports to a drawing process, and calls `show` with each PNG, from another thread."""

    def __init__(self, show: Callable[[bytes], None]) -> None:
        self._show = show
        self._next: RunReport | None = None
        self._is_closed = False
        self._wake = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._paint, name="torchdebug", daemon=True)

    def request(self, report: RunReport) -> None:
        """Ask for a picture of `report`, without waiting. If the process has failed, none comes."""
        self._next = report
        self._wake.set()
        if self._process is None and not self._is_closed:
            pipe = subprocess.PIPE
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, "-P", "-m", __name__]
            try:
                # In a session of its own, as a notebook's interrupt goes to the kernel's whole process group.
                self._process = subprocess.Popen(
                    command,
                    stdin=pipe,
                    stdout=pipe,
                    stderr=subprocess.DEVNULL,
                    env=environment,
                    start_new_session=True,
                )
            except OSError:
                self._is_closed = True
            else:
                self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        if self._process is not None:
            with suppress(OSError), self._process:
                self._process.kill()
                self._thread.join()

    def _paint(self) -> None:
        assert self._process is not None and self._process.stdin and self._process.stdout
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            while self._wake.wait() and not self._is_closed:
                self._wake.clear()
                pickle.dump(self._next, self._process.stdin)
                self._process.stdin.flush()
                self._show(pickle.load(self._process.stdout))


def _serve() -> None:
    from torchdebug.reports.figures import to_png

    while True:
        pickle.dump(to_png(pickle.load(sys.stdin.buffer).figure()), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()

"""The words that differ between a notebook and a script. Needs no torch."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    """How a report names a cell and spells its advice. The defaults suit a script."""

    cell_name: Callable[[str], str | None] = lambda filename: None
    """`Cell In[4]` for the file name that a cell was compiled under."""
    unfold: str = ""
    trace: str = "TrainingRun(trace=True)"
    not_retried: Callable[[], str] = lambda: "the code is not in a TrainingRun"
    expandable_segments: str = 'torchdebug.configure_allocator("expandable_segments:True")'

    def place(self, filename: str, line: int) -> str:
        if cell := self.cell_name(filename):
            return f"{cell}, line {line}"
        home = os.path.expanduser("~") + os.sep
        if filename.startswith(home):
            filename = os.path.join("~", filename.removeprefix(home))
        return f"File {filename}:{line}"


_hosts = [Host()]


def current_host() -> Host:
    return _hosts[-1]


@contextmanager
def hosted_by(host: Host) -> Iterator[None]:
    _hosts.append(host)
    try:
        yield
    finally:
        _hosts.remove(host)

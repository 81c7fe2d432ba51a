"""What stays known about an error once its frames have been cleared to free their tensors."""

from dataclasses import dataclass
from typing import Protocol
from weakref import WeakSet

from torchdebug._util.oom import chain
from torchdebug.reports.variables import VariablesReport
from torchdebug.shell.last_error import remember, remembered_for
from torchdebug.shell.sources import read
from torchdebug.shell.stack import Stack, read_stack
from torchdebug.shell.table import Lister


@dataclass(frozen=True)
class Remembered:
    stack: Stack
    tables: tuple[VariablesReport, ...]


class FrameOwner(Protocol):
    def release(self, error: BaseException, remembered: Remembered) -> None:
        """Let go of everything that came from the frames of `error`, if it holds any."""


holders: WeakSet[FrameOwner] = WeakSet()


def remember_frames(error: BaseException) -> None:
    """Call this just before clearing the frames of `error` and of the errors chained to it.

    It keeps their labels and typed tables as plain data, without reading any tensor's values, and makes every
    open post-mortem let go of them.
    """
    if remembered_for(error) is not None:
        return
    stack, frames = read_stack(error)
    # Held until all are listed, since the lister knows values by their addresses.
    variables = [read(frame) for frame in frames]
    lister = Lister(values=False)
    remembered = Remembered(stack, tuple(map(lister.table, variables)))
    for link in chain(error):
        remember(link, remembered)
        for holder in list(holders):
            holder.release(link, remembered)

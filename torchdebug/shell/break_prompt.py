"""Pausing at a prompt, where a run cannot be set aside: in a script, or in a cell that awaits."""

import sys
from traceback import walk_stack

from torchdebug._introspect.frames import is_users
from torchdebug.reports.parts import Text
from torchdebug.training.pausing.paused import Paused


class BreakPrompt:
    """The host of a run's pauses that opens `debug_shell` in the innermost frame of the user's code."""

    def __init__(self) -> None:
        self._is_stopped = False

    def wait(self, paused: Paused) -> None:
        # These import IPython, which a script pays for only when it gets here.
        from torchdebug.shell.debug_shell import debug_shell
        from torchdebug.shell.prompt import show

        show(
            Text(paused.headline()),
            Text("torchdebug.paused() has the batch and the layers' values.", "muted"),
        )
        frames = (frame for frame, _ in walk_stack(sys._getframe()))
        debug_shell(next(filter(is_users, frames), {}))
        if self._is_stopped:
            raise KeyboardInterrupt

    def stop(self) -> None:
        self._is_stopped = True
        print("The run ends when you leave this prompt.")

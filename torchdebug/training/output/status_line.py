"""A progress bar at the foot of a terminal that makes way for whatever else is written there."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress

from torchdebug._util.patching import wrapped
from torchdebug.reports.terminal import Column, Console, Verbatim, progress

_BAR_WIDTH = 20


class StatusLine:
    """A one-line bar that wraps `write` on stdout and stderr, to erase itself before any other output.

    Rich's `Live` replaces the streams instead, which misses log handlers and tqdm: they keep the old ones.
    """

    def __init__(self, total: int | None) -> None:
        """With a total it fills and tells the time left; without, it pulses and tells the time so far."""
        self._terminal = sys.stderr
        self._write = sys.stderr.write
        self._console = Console(file=sys.stderr, force_jupyter=False)
        if self._console.legacy_windows:  # It would print colour codes as they are.
            self._console = Console(file=sys.stderr, force_jupyter=False, color_system=None)
        self._bar = _bar(self._console, has_end=total is not None)
        self._task = self._bar.add_task("", total=total)
        self._width_shown = 0
        self._is_line_taken = False
        """Whether the last output had no line end, like a progress bar of the user's. Ours then hides."""
        self._undo = ExitStack()
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, TypeError):  # Not every stream can be given a new method.
                if stream.isatty():
                    self._undo.enter_context(wrapped(stream, "write", self._make_way))
        self._undo.callback(self._erase)

    def show(self, words: str, done: int) -> None:
        self._bar.update(self._task, description=words, completed=done)
        if not self._is_line_taken:
            self._console.size = self._columns() - 1, 1  # A dumb terminal ignores a width alone.
            with self._console.capture() as captured:
                self._console.print(self._bar.get_renderable())
            text = captured.get().partition("\n")[0]
            blank = " " * self._width_shown
            self._width_shown = Verbatim.from_ansi(text).cell_len
            self._draw(f"\r{blank}\r{text}")

    def start_fresh_line(self) -> None:
        if self._is_line_taken:
            with suppress(OSError):
                sys.stdout.flush()
            self._is_line_taken = False
            self._draw("\n")

    def close(self) -> None:
        self._undo.close()
        self.start_fresh_line()

    def _make_way(self, write: Callable[[str], int], text: str) -> int:
        if text:
            self._erase()
            self._is_line_taken = not text.endswith("\n")
        return write(text)

    def _erase(self) -> None:
        width = self._width_shown
        self._width_shown = 0
        if width:
            self._draw(f"\r{' ' * width}\r")

    def _draw(self, text: str) -> None:
        with suppress(OSError):  # A terminal that has gone must not end the training.
            self._write(text)
            self._terminal.flush()

    def _columns(self) -> int:
        try:
            return os.get_terminal_size(self._terminal.fileno()).columns or 80
        except (OSError, ValueError):
            return 80


def _bar(console: Console, *, has_end: bool) -> progress.Progress:
    """Return a rich `Progress` that is used only to lay the line out, and is never started."""
    cropped = Column(no_wrap=True, overflow="crop")  # Not every encoding has an ellipsis.
    clock = progress.TimeRemainingColumn if has_end else progress.TimeElapsedColumn
    words = progress.TextColumn("{task.description}", markup=False, table_column=cropped)
    return progress.Progress(
        words, progress.BarColumn(_BAR_WIDTH), clock(table_column=cropped), console=console
    )

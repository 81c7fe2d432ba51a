"""The state of a post-mortem, and what remains of it once the frames are cleared to free their tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from weakref import WeakSet

from torchdebug._util.interpreter import own_variables
from torchdebug._util.oom import chain
from torchdebug.reports.frames import FrameReport, StackReport, VariablesReport
from torchdebug.shell.last_error import remember, remembered_for
from torchdebug.shell.scope import Scope
from torchdebug.shell.sources import read
from torchdebug.shell.stack import Stack, read_stack
from torchdebug.shell.table import Lister


@dataclass(frozen=True)
class Remembered:
    """What stays known of an error once its frames are cleared: their labels, and a table for each."""

    stack: Stack
    tables: tuple[VariablesReport, ...]


_sessions: "WeakSet[Session]" = WeakSet()


def remember_frames(error: BaseException) -> None:
    """Describe the frames of `error` and of the errors chained to it, just before they are cleared.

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
        for session in list(_sessions):
            session.release(link, remembered)


class Session:
    """One post-mortem: the frames of an error, the selected one, and a scope for running code in each.

    Names that a frame lacks are looked up in `notebook`, so that `plt` works in a frame of torch's too. Once
    the frames have been cleared to free memory, only their labels and tables of variables remain.
    """

    def __init__(
        self, error: BaseException | Remembered, notebook: Mapping[str, object], *, batch: object = None
    ) -> None:
        if isinstance(error, BaseException):
            error = remembered_for(error) or error
        self.error: BaseException | None = None
        self._remembered: Remembered | None = None
        self._frames: list[FrameType] = []
        if isinstance(error, Remembered):
            self._remembered = error
            self.stack = error.stack
        else:
            self.error = error
            self.stack, self._frames = read_stack(error, batch)
        self.is_closed = False
        self.on_letting_go: list[Callable[[], None]] = []
        self._notebook = notebook
        self._scopes: dict[FrameType, Scope] = {}
        self.selected = self.stack.start
        _sessions.add(self)

    def is_about(self, error: BaseException | Remembered | None) -> bool:
        return error is not None and (error is self.error or error is self._remembered)

    def is_released(self, number: int) -> bool:
        if not self._frames:
            return True
        # Someone else may have cleared it. A frame with arguments is otherwise never empty.
        frame = self._frames[number]
        return bool(frame.f_code.co_argcount and not own_variables(frame) & read(frame).keys())

    def variables(self, number: int) -> dict[str, object]:
        return read(self._frames[number]) if self._frames else {}

    def scope(self, number: int) -> Scope:
        """Return the scope of a frame. Assignments persist in it, and reach neither frame nor notebook."""
        frame = self._frames[number]
        if frame not in self._scopes:
            self._scopes[frame] = Scope([frame, frame.f_globals, self._notebook], write_back=False)
        return self._scopes[frame]

    def refresh(self) -> None:
        """Follow the notebook's variables, so that one that was deleted is not pinned here."""
        for scope in self._scopes.values():
            scope.pull()

    def frame_report(self, number: int) -> FrameReport:
        if self._frames:
            table = Lister().table(self.variables(number), self._frames[number])
        else:
            table = self._remembered.tables[number] if self._remembered else VariablesReport(())
        return FrameReport(self.stack.frames[number], table, self.is_released(number))

    def stack_report(self) -> StackReport:
        return StackReport(self.stack.frames, self.selected)

    def release(self, error: BaseException, remembered: Remembered) -> None:
        """If this is the post-mortem of `error`, let go of its frames and show `remembered` instead."""
        if error is self.error:
            if remembered.stack != self.stack:
                self.stack = remembered.stack
                self.selected = remembered.stack.start
            self._remembered = remembered
            self._let_go()

    def close(self) -> None:
        self.is_closed = True
        self._let_go()

    def _let_go(self) -> None:
        for scope in self._scopes.values():
            scope.close()
        self.error = None
        self._frames = []
        self._scopes = {}
        for callback in self.on_letting_go:
            callback()

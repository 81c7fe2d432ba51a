"""A prompt in the frames of an error."""

import re
import sys

from IPython.core.getipython import get_ipython

from torchdebug._introspect.values import brief
from torchdebug.reports.parts import Part, Text
from torchdebug.shell.last_error import last_error
from torchdebug.shell.opening import open_prompt
from torchdebug.shell.prompt import Conversation, show
from torchdebug.shell.scope import Scope
from torchdebug.shell.session import Session
from torchdebug.shell.stack import NoSuchFrame

NO_ERROR = "There is no error to look at yet."
NO_FRAMES = "That error has no frames to look at: it was never raised, or no code had started to run."

_MOVE = re.compile(r"(%?)(up|u|down|d|frame|f|where|w|frames|bt)(?:\s+([\w.(<][\w.()\[\]<>]*))?")


class _PostMortemConversation(Conversation):
    def __init__(self, session: Session) -> None:
        self._session = session
        super().__init__(self._selected_scope())

    def banner(self) -> list[Part]:
        moves = "Move with up, down, frame NUMBER or frame MODULE.PATH; where lists the frames."
        return [*super().banner(), Text(moves)]

    def obey(self, line: str) -> bool:
        move = _MOVE.fullmatch(line.strip())
        if move is None:
            return super().obey(line)
        percent, command, word = move.groups("")
        # A variable such as `up` wins over the command, which is then written `%up`. `up 2` is not Python.
        if not percent and command in self.scope.names and not word[:1].isalnum():
            return super().obey(line)
        session = self._session
        if command in ("where", "w", "frames", "bt"):
            show(*session.stack_report().parts())
            return True
        try:
            session.selected = self._destination(command[0], word)
        except NoSuchFrame as problem:
            show(Text(str(problem)))
        else:
            self.scope = self._selected_scope()
            show(*session.frame_report(session.selected).parts())
        return True

    def _destination(self, command: str, word: str) -> int:
        """Return the frame that `command` (u, d or f, for up, down or frame) leads to, given its argument."""
        stack = self._session.stack
        selected = self._session.selected
        if command == "f":
            return stack.find(word) if word else selected
        if word and not word.isdecimal():
            raise NoSuchFrame(f"up and down take a number of frames; to go to one, type frame {word}.")
        count = int(word or 1)
        if command == "u":
            if selected == 0:
                raise NoSuchFrame("This is already the outermost frame.")
            return max(selected - count, 0)
        last = len(stack.frames) - 1
        if selected == last:
            raise NoSuchFrame("This is already the innermost frame.")
        return min(selected + count, last)

    def _selected_scope(self) -> Scope:
        if self._session.is_released(self._session.selected):
            return Scope([{}], write_back=False)
        return self._session.scope(self._session.selected)


def post_mortem(exc: BaseException | None = None) -> None:
    """Open a prompt in the frame where `exc` was raised; `up`, `down` and `frame` move to the others.

    By default `exc` is the exception being handled, or else the last uncaught one. Where no one can answer,
    the frames and the table are printed. Under torch.distributed the prompt opens on the rank at fault.
    """
    if exc is not None and not isinstance(exc, BaseException):
        raise TypeError(f"post_mortem takes an exception, or nothing for the last one, not {brief(exc)}")
    error = next((each for each in (exc, sys.exception(), last_error()) if each is not None), None)
    if error is None:
        show(Text(NO_ERROR))
        return
    shell = get_ipython()
    session = Session(error, {} if shell is None else shell.user_ns)
    try:
        if session.stack.frames:
            prompt_in(session)
        else:
            show(Text(NO_FRAMES))
    finally:
        session.close()


def prompt_in(session: Session) -> None:
    opening = [*session.stack_report().parts(), *session.frame_report(session.selected).parts()]
    open_prompt(_PostMortemConversation(session), opening, session.error)

"""`%debug_shell` and `%%debug_shell`: the post-mortem of the last error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from torchdebug._util.patching import wrapped
from torchdebug.notebook.magics import LineParser, register
from torchdebug.notebook.pause_magic import paused_cells
from torchdebug.shell.last_error import SavedLastError, forget, last_error

if TYPE_CHECKING:
    from torchdebug.notebook.inspector import Inspector
    from torchdebug.shell.scope import Scope
    from torchdebug.shell.session import Remembered, Session

_LINE = """Show the frames of the paused run or of the last error, and the variables of one of them by type.

In a notebook this does not block: click through the frames, or run cells in one with %%debug_shell.
In a terminal it opens a prompt, where up, down and frame move between them."""
_CELL = """Run this cell in a frame of the paused run or of the last error.

The cell sees the frame's variables, and the notebook's behind them. What it assigns is kept for the next
such cell in the same frame, and never reaches the notebook. Helpers are under the name debug."""


def _parser(magic: str, description: str, default: str) -> LineParser:
    parser = LineParser(magic, description)
    explanation = f"a frame's number, or a module path such as head.1 (default: {default})"
    parser.add_argument("frame", metavar="FRAME", nargs="?", help=explanation)
    return parser


class _PostMortems:
    """Implements both magics. They share one `Session`, for as long as its error is the last one."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._session: Session | None = None
        self._inspector: Inspector | None = None
        self._saved: SavedLastError | None = None
        """The last error as it was before the running debugging cell, to put back if that cell fails."""
        self.line_parser = _parser("%debug_shell", _LINE, "the innermost of your code or of a module")
        self.cell_parser = _parser("%%debug_shell", _CELL, "the selected one")

    def inspect(self, line: str) -> None:
        """`%debug_shell`: show the widgets in a notebook, or open a prompt in a terminal."""
        choice = self._choose(self.line_parser, line)
        self._saved = None  # An error further down this cell is the user's own, and does count.
        if choice is None:
            return
        session, number = choice
        session.selected = session.stack.start if number is None else number
        if hasattr(self._shell, "kernel"):
            from torchdebug.notebook.inspector import Inspector

            self._inspector = self._inspector or Inspector(session)
            self._inspector.show()
        else:
            from torchdebug.shell.post_mortem import prompt_in

            prompt_in(session)

    def run_cell(self, line: str, cell: str) -> None:
        """`%%debug_shell`: run the cell in a frame."""
        __tracebackhide__ = True
        if (choice := self._choose(self.cell_parser, line)) is None:
            return
        from torchdebug.shell.scope import run_in_scope

        session, number = choice
        number = session.selected if number is None else number
        if session.is_released(number):
            print("The cell was not run: this frame's tensors were released to free their memory.")
            print(f"%debug_shell {number} still describes them. To use them, run the failed cell again.")
            return
        value = run_in_scope(self._shell, session.scope(number), cell, first_line=2)
        # Shown as the cell's result, but kept out of Out and _, which would pin it for good.
        hook = self._shell.displayhook
        size = hook.cache_size
        hook.cache_size = 0
        try:
            sys.displayhook(value)
        finally:
            hook.cache_size = size

    def _scope_for(self, line: str) -> "Scope | None":
        """Return the scope that a `%%debug_shell` line names, for tab completion. Prints nothing."""
        session = self._current()
        if session is None or not session.stack.frames:
            return None
        word = self.cell_parser.parse_line(line).frame
        number = session.selected if word is None else session.stack.find(word)
        return None if session.is_released(number) else session.scope(number)

    def complete(self, original: Any, text: str, offset: int) -> Iterator[Any]:
        """Complete a frame's names in a `%%debug_shell` cell. IPython's own hooks see only one line."""
        line, newline, body = text.lstrip().partition("\n")
        start = len(text) - len(body)
        scope = None
        if newline and offset >= start and line.split()[0] == "%%debug_shell":
            with suppress(UsageError, LookupError):
                scope = self._scope_for(line.removeprefix("%%debug_shell"))
        if scope is None:
            yield from original(text, offset)
            return
        with scope.completing(self._shell):
            # A comment of the same length takes the place of the first line, so offsets stay as they are.
            found = list(original("#" * (start - 1) + "\n" + body, offset))
        yield from found

    def after_cell(self, result: Any) -> None:
        """A mistake in a debugging cell must not replace the error that is being debugged."""
        if self._saved is not None and result is not None and not result.success:
            self._saved.restore()
        self._saved = None
        self._close_if_stale()
        if self._session is not None:
            self._session.refresh()

    def close(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session = None
        self._inspector = None

    def _choose(self, parser: LineParser, line: str) -> "tuple[Session, int | None] | None":
        """Return the session and the frame that `line` names, if any. Or print why not, and return None."""
        self._saved = SavedLastError()
        options = parser.parse_line(line)
        if options.help:
            print(parser.format_help())
            return None
        from torchdebug.shell.post_mortem import NO_ERROR, NO_FRAMES
        from torchdebug.shell.stack import NoSuchFrame

        session = self._current()
        if session is None or not session.stack.frames:
            print(NO_ERROR if session is None else NO_FRAMES)
            return None
        if options.frame is None:
            return session, None
        try:
            number = session.stack.find(options.frame)
        except NoSuchFrame as problem:
            print(problem)
            return None
        if note := session.stack.ambiguity(options.frame):
            print(note)
        return session, number

    def _current(self) -> "Session | None":
        from torchdebug.shell.session import Session

        self._close_if_stale()
        subject = self._subject()
        if self._session is not None or subject is None:
            return self._session
        cell = paused_cells.get(self._shell)
        if cell is None:
            self._session = Session(subject, self._shell.user_ns)
        else:
            self._session = Session(subject, self._shell.user_ns, batch=cell.batch)
            cell.on_going_on.append(self.close)
        return self._session

    def _subject(self) -> "BaseException | Remembered | None":
        """A paused run's frames come before any error of the cells that have run since."""
        cell = paused_cells.get(self._shell)
        return last_error() if cell is None else cell.frames

    def _close_if_stale(self) -> None:
        subject = self._subject()
        if self._session is not None and not self._session.is_about(subject):
            self.close()


def _magic(function: Callable[..., None], parser: LineParser) -> Callable[..., None]:
    """Wrap a method in a function whose docstring is the parser's help, for `%debug_shell?`."""

    def debug_shell(*arguments: str) -> None:
        __tracebackhide__ = True
        function(*arguments)

    debug_shell.__doc__ = parser.format_help()
    return debug_shell


def _keep_last_error(showtraceback: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """Keep IPython from recording a mistyped magic as the last error, which would end the post-mortem."""
    saved = SavedLastError() if isinstance(sys.exception(), UsageError) else None
    showtraceback(*arguments, **options)
    if saved is not None:
        saved.restore()


def install(shell: InteractiveShell, undo: ExitStack) -> None:
    magics = _PostMortems(shell)
    undo.callback(forget)
    undo.callback(magics.close)
    shell.events.register("post_run_cell", magics.after_cell)
    undo.callback(shell.events.unregister, "post_run_cell", magics.after_cell)
    register(shell, "line", "debug_shell", _magic(magics.inspect, magics.line_parser), undo)
    register(shell, "cell", "debug_shell", _magic(magics.run_cell, magics.cell_parser), undo)
    undo.enter_context(wrapped(shell, "showtraceback", _keep_last_error))
    undo.enter_context(wrapped(shell.Completer, "completions", magics.complete))

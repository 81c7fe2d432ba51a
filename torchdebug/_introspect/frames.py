"""The frames of a traceback, and whose code each one runs. Needs no torch."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import CodeType, FrameType, TracebackType

from torchdebug._torch_private.module_names import OPERATORS
from torchdebug._util.interpreter import PACKAGE, is_library_file, locals_of, short_name

_RUNNERS = ("IPython", "runpy")
# What torchdebug goes through to run an operator that it watches, or to enter a block of its own.
_PLUMBING = (OPERATORS, "contextlib")


@dataclass(frozen=True)
class Frame:
    """A live frame, at the place where the exception passed through it."""

    live: FrameType
    line: int
    instruction: int

    @property
    def code(self) -> CodeType:
        return self.live.f_code

    @property
    def module_name(self) -> str:
        return _module_name(self.live)

    @cached_property
    def library(self) -> str | None:
        return library_of(self.live)

    @cached_property
    def locals(self) -> Mapping[str, object]:
        return locals_of(self.live)

    @property
    def receiver(self) -> object:
        """`self`, if this is a method, and otherwise None. In a `forward` it may have any name."""
        first = self.code.co_varnames[0] if self.code.co_argcount else ""
        is_forward = short_name(self.code).endswith(".forward")
        return self.locals.get(first) if first == "self" or is_forward else None

    def runs(self, module: str, *functions: str) -> bool:
        """Whether this is one of `functions` (any, if none is given) in `module` or below it."""
        is_named = not functions or self.code.co_name in functions
        return is_named and f"{self.module_name}.".startswith(f"{module}.")


def library_of(frame: FrameType) -> str | None:
    """The top-level package that `frame` belongs to; None if it runs the user's own code."""
    filename = frame.f_code.co_filename
    if filename.startswith(PACKAGE):
        return "torchdebug"
    if filename.startswith("<eval_with_key>"):  # Code that torch.fx generated.
        return "torch"
    package = _module_name(frame).partition(".")[0]
    if package == "torch" or is_library_file(filename) or filename.endswith((".pyx", ".pxi")):
        return package or "a library"
    is_generated = filename == "<string>" and (package == "torchdebug" or package in sys.stdlib_module_names)
    return package if is_generated else None


def is_top_level(code: CodeType) -> bool:
    """Whether `code` is a cell's or a file's own. IPython 7 changes its `co_name`."""
    return code.co_qualname == "<module>"


def is_users(frame: FrameType) -> bool:
    return library_of(frame) is None


def frames_of(traceback: TracebackType | None) -> list[Frame]:
    """Return the frames from the user's cell or script inwards, without torchdebug's own."""
    frames: list[Frame] = []
    is_launching = False  # Whether torchdebug, through IPython or runpy, is starting a cell or a script.
    is_ours = False
    while traceback is not None:
        # The line is None where an instruction belongs to none.
        frame = Frame(traceback.tb_frame, traceback.tb_lineno or 0, traceback.tb_lasti)
        traceback = traceback.tb_next
        if is_launching and frame.library is None and is_top_level(frame.code):
            frames.clear()  # What came before only launched the cell.
        is_launching = frame.library == "torchdebug" or (is_launching and frame.library in _RUNNERS)
        is_ours = frame.library == "torchdebug" or (is_ours and frame.module_name in _PLUMBING)
        if not is_ours:
            frames.append(frame)
    # A shell catches the exception in a frame of its own.
    start = next((index for index, frame in enumerate(frames) if frame.library not in _RUNNERS), 0)
    return frames[start:]


def traceback_of(frames: list[Frame]) -> TracebackType | None:
    """A new traceback of only these frames."""
    traceback = None
    for frame in reversed(frames):
        traceback = TracebackType(traceback, frame.live, frame.instruction, frame.line)
    return traceback


def shown_chain(error: BaseException) -> list[BaseException]:
    """`error` and those behind it that Python would print, outermost first."""
    chain: dict[int, BaseException] = {}
    link: BaseException | None = error
    while link is not None and id(link) not in chain:
        chain[id(link)] = link
        link = link.__cause__ if link.__suppress_context__ else link.__context__
    return list(chain.values())


def _module_name(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if type(name) is str else ""

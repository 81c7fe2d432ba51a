"""Finds code that is waiting to catch an out-of-memory error. Resuming would hide the error from it."""

import ast
import builtins
import re
import sys
import threading
from collections import ChainMap
from itertools import pairwise
from types import CodeType, FrameType

import torch

from torchdebug._introspect.frames import Frame, library_of
from torchdebug._introspect.peek import peek, scope_of
from torchdebug._introspect.source import place_of

# Trainers catch everything in order to clean up. A batch-size finder is told from them by its words.
_ABOUT_MEMORY = re.compile(r"(?<![a-z])oom|out.?of.?memory|reduce_batch_size", re.IGNORECASE)


class Handlers:
    """Reads the stack of the thread that has called `start`, as far as it has grown since."""

    def __init__(self) -> None:
        self._thread = self._start = self._line = 0
        self._known: dict[tuple[str, CodeType, int], str | None] = {}

    def start(self) -> None:
        self._thread = threading.get_ident()
        frame = sys._getframe()
        while frame.f_back is not None and library_of(frame) in ("torchdebug", "contextlib"):
            frame = frame.f_back
        self._start, self._line = id(frame), frame.f_lineno

    def stack(self) -> list[Frame]:
        """Return the frames inside the run, innermost first. Backward may be asking from another thread."""
        frames: list[Frame] = []
        frame: FrameType | None = sys._current_frames()[self._thread]
        while frame is not None:
            if library_of(frame) != "torchdebug":
                frames.append(Frame(frame, frame.f_lineno, frame.f_lasti))
            frame = None if id(frame) == self._start else frame.f_back
        return frames

    def waiting(self) -> str | None:
        """Return who is waiting to catch the error, in words, if anyone is."""
        for frame in self.stack():
            if frame.code.co_exceptiontable and frame.library != "torch":
                if (key := (frame.code.co_filename, frame.code, frame.instruction)) not in self._known:
                    self._known[key] = self._handler_in(frame)
                if found := self._known[key]:
                    return found
        return None

    def _handler_in(self, frame: Frame) -> str | None:
        first_line = self._line if id(frame.live) == self._start else 0
        position = place_of(frame)
        for block, inner in pairwise(position.nodes):
            if isinstance(block, ast.Try) and inner in block.body and block in position.blocks:
                for handler in block.handlers if block.lineno > first_line else ():
                    is_about_memory = _ABOUT_MEMORY.search(ast.unparse(handler))
                    if frame.library is not None:
                        if is_about_memory and not _only_cleans_up(handler):
                            return f"{frame.library}'s {frame.code.co_name}() is"
                    elif kinds := _catching(handler, frame):
                        is_broad = kinds <= {Exception, BaseException} and not is_about_memory
                        if not (is_broad and _only_cleans_up(handler)):
                            return f"your `except` on line {handler.lineno} is; remove or narrow it to resume"
        return None


def _catching(handler: ast.ExceptHandler, frame: Frame) -> set[type]:
    """Return the classes through which the handler would catch the error."""
    if handler.type is None:
        return {BaseException}
    named = peek(handler.type, ChainMap(scope_of(frame), vars(builtins)))  # type: ignore[arg-type]
    kinds = named if isinstance(named, tuple) else (named,)
    return {kind for kind in kinds if isinstance(kind, type) and issubclass(torch.OutOfMemoryError, kind)}


def _only_cleans_up(handler: ast.ExceptHandler) -> bool:
    """Return whether every way through the handler raises."""
    leaves = any(isinstance(node, ast.Return | ast.Continue | ast.Break) for node in ast.walk(handler))
    return not leaves and _ends_by_raising(handler.body)


def _ends_by_raising(block: list[ast.stmt]) -> bool:
    match block:
        case [*_, ast.If(body=body, orelse=orelse)]:
            return _ends_by_raising(body) and _ends_by_raising(orelse)
    return bool(block) and isinstance(block[-1], ast.Raise)

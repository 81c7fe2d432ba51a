"""Finds code that is waiting to catch an out-of-memory error. Resuming would hide the error from it.

A handler sees the error first if it is about memory, or if training would go on after it, as when it skips a
batch. One that could only end the training does not count.
"""

import ast
import re
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType, FrameType

import torch

from torchdebug._introspect.frames import Frame, library_of
from torchdebug._introspect.handlers import catches, handlers_around, nodes_in_scope
from torchdebug._introspect.source import called_name

# Trainers catch everything in order to clean up. A batch-size finder is told from them by its words.
_ABOUT_MEMORY = re.compile(r"(?<![a-z])oom|out.?of.?memory|reduce_batch_size", re.IGNORECASE)
_TRAINING_CALL = re.compile(r"^(train|fit|backward|step)($|_)")
_EXITS = ("exit", "quit", "_exit")
_LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class _Place:
    """What the source says about the place where one frame is running."""

    is_in_loop: bool
    handler: str | None = None
    """Describes, for the report, the innermost `except` that would swallow the error."""
    wants_error: bool = False
    """Whether that handler must see the error. If False, it must only if some caller is in a loop."""


class Handlers:
    """Searches the stack of the thread that called `start`, from that call's frame inwards."""

    def __init__(self) -> None:
        self._thread = 0
        self._start = 0
        self._line = 0
        self._known: dict[tuple[str, CodeType, int], _Place] = {}

    def start(self) -> None:
        self._thread = threading.get_ident()
        frame = sys._getframe()
        while frame.f_back is not None and library_of(frame) in ("torchdebug", "contextlib"):
            frame = frame.f_back
        self._start = id(frame)
        self._line = frame.f_lineno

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
        """Describe the handler that is waiting to catch the error, or return None if there is none."""
        keeper = None
        for frame in self.stack():
            if frame.library == "torch" or not (keeper or frame.code.co_exceptiontable):
                continue
            place = self._place(frame)
            if keeper and place.is_in_loop:
                return keeper
            if place.wants_error:
                return place.handler
            keeper = keeper or place.handler
        return None

    def _place(self, frame: Frame) -> _Place:
        key = frame.code.co_filename, frame.code, frame.instruction
        if key not in self._known:
            self._known[key] = self._read(frame)
        return self._known[key]

    def _read(self, frame: Frame) -> _Place:
        first_line = self._line if id(frame.live) == self._start else 0
        nodes = [node for node in nodes_in_scope(frame) if getattr(node, "lineno", 0) > first_line]
        is_in_loop = any(isinstance(node, _LOOPS) for node in nodes)
        keeper = None
        for block, handler in handlers_around(nodes):
            is_about_memory = bool(_ABOUT_MEMORY.search(ast.unparse(handler)))
            if frame.library is not None:
                if is_about_memory and not _only_cleans_up(handler):
                    words = f"{frame.library}'s {frame.code.co_name}() is"
                    return _Place(is_in_loop, words, wants_error=True)
            elif catches(handler, frame, torch.OutOfMemoryError):
                words = f"your `except` on line {handler.lineno} is; remove or narrow it to resume"
                swallows = not _only_cleans_up(handler)
                if is_about_memory or (swallows and _goes_on(handler, block, nodes)):
                    return _Place(is_in_loop, words, wants_error=True)
                if swallows:
                    keeper = keeper or words
        return _Place(is_in_loop, keeper)


def _goes_on(handler: ast.ExceptHandler, block: ast.Try, nodes: Sequence[ast.AST]) -> bool:
    """Return whether the handler trains by itself, or leads back into a loop of its own function."""
    names = [called_name(node) or "" for node in ast.walk(handler)]
    if any(name == called_name(nodes[-1]) or _TRAINING_CALL.search(name) for name in names):
        return True
    loops = len([node for node in nodes[: nodes.index(block)] if isinstance(node, _LOOPS)])
    if any(isinstance(node, ast.Continue) for node in ast.walk(handler)):
        return loops > 0
    last = handler.body[-1]
    if isinstance(last, ast.Break):
        return loops > 1
    return loops > 0 and not isinstance(last, ast.Return)


def _only_cleans_up(handler: ast.ExceptHandler) -> bool:
    """Return whether every way through the handler raises or exits."""
    leaves = any(isinstance(node, ast.Return | ast.Continue | ast.Break) for node in ast.walk(handler))
    return not leaves and _ends_by_raising(handler.body)


def _ends_by_raising(block: list[ast.stmt]) -> bool:
    match block:
        case [*_, ast.If(body=body, orelse=orelse)]:
            return _ends_by_raising(body) and _ends_by_raising(orelse)
        case [*_, ast.Expr(value=call)]:
            return called_name(call) in _EXITS
    return bool(block) and isinstance(block[-1], ast.Raise)

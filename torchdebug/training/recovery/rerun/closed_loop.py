"""A loop that is inside a call, such as `trainer.train()`, where no single step can be run again."""

import sys
from dataclasses import dataclass
from traceback import walk_stack, walk_tb
from types import FrameType

from torchdebug._introspect.frames import Frame, is_top_level, library_of
from torchdebug._introspect.source import place_of, quoted


@dataclass(frozen=True)
class ClosedLoop:
    call: str
    is_a_trainers: bool
    """A library's trainer has state of its own, so not even a snapshot lets it start again."""

    @classmethod
    def around_here(cls) -> "ClosedLoop":
        """From the stack, between two steps."""
        is_a_trainers = False
        for frame, line in walk_stack(sys._getframe()):
            is_a_trainers |= _is_a_trainers(frame)
            if library_of(frame) is None and is_top_level(frame.f_code):
                node = place_of(Frame(frame, line, frame.f_lasti)).node
                return cls(quoted(node) if node else "a call", is_a_trainers)
        return cls("a call", is_a_trainers)

    def refusal(self) -> str:
        advice = "" if self.is_a_trainers else "; --snapshot epoch keeps a copy to go back to"
        return f"{self.call} runs its own loop, and has updated the weights{advice}"


def is_in_trainer(error: BaseException) -> bool:
    """Return whether `error` was raised inside the `fit` or `train` of a library."""
    return any(_is_a_trainers(frame) for frame, _ in walk_tb(error.__traceback__))


def _is_a_trainers(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("fit", "train") and library_of(frame) not in (None, "torch", "torchdebug")

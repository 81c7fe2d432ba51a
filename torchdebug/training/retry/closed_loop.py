"""A loop that is inside a call, such as `trainer.train()`, where no single step can be run again."""

import sys
from dataclasses import dataclass
from traceback import walk_stack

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
            library = library_of(frame)
            is_a_trainers |= library not in (None, "torch", "torchdebug") and frame.f_code.co_name in (
                "fit",
                "train",
            )
            if library is None and is_top_level(frame.f_code):
                node = place_of(Frame(frame, line, frame.f_lasti)).node
                return cls(quoted(node) if node else "a call", is_a_trainers)
        return cls("a call", is_a_trainers)

    def refusal(self) -> str:
        advice = "" if self.is_a_trainers else "; --snapshot epoch keeps a copy to go back to"
        return f"{self.call} runs its own loop, and has updated the weights{advice}"

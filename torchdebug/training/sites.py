"""The places where a run may go back to: a loop's body, a whole cell, or a function."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torchdebug.training.closed_loop import ClosedLoop
from torchdebug.training.rollback.usage import Usage


class Role(Enum):
    UNIT = auto()
    """The body of the innermost loop that calls backward."""
    EPOCH = auto()
    """What lies directly around such a loop."""
    OUTER = auto()
    """Further out."""
    UNKNOWN = auto()
    """A retry unit, if training turns out to happen in it."""


@dataclass(eq=False)
class Site:
    role: Role
    namespace: MutableMapping[str, Any]
    usage: Usage
    batch: tuple[str, ...] = ()
    """The names that the loop binds."""
    after_backward: frozenset[str] = frozenset()
    """The names that are read after backward."""
    is_outermost: bool = False
    is_function: bool = False
    backwards: int = 0
    """The most in one turn."""
    parts: int = 1
    closed_loop: ClosedLoop | None = None
    has_trained: bool = False
    is_epoch: bool | None = None
    has_inner: bool = False
    idle_turns: int = 0
    events_seen: int = 0


class Stop(BaseException):
    """`--max-steps` has been reached. Not an Exception, so that it gets past the user's own handlers."""


class CutShort(BaseException):
    """Ends an attempt of `turn` from inside, just after backward. `then` prepares the next."""

    def __init__(self, turn: object, then: Callable[[], None]) -> None:
        self.turn, self.then = turn, then

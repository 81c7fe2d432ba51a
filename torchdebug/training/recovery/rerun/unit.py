"""The retry unit: the piece of the user's code that is run again when memory runs out.

Usually that is the body of `for batch in loader:`. It can also be a whole cell, or a call of `run.step`.
"""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from torchdebug.training.recovery.rerun.closed_loop import ClosedLoop
from torchdebug.training.recovery.rerun.rollback.long_containers import LongContainers
from torchdebug.training.recovery.rerun.rollback.usage import Usage


class UnitRole(Enum):
    STEP = auto()
    """The body of the innermost loop that calls backward."""
    EPOCH = auto()
    """What lies directly around such a loop."""
    OUTER = auto()
    """Further out."""
    UNKNOWN = auto()
    """A step or an epoch, if training turns out to happen in it."""


@dataclass(eq=False)
class RetryUnit:
    """A piece of code that may be run again, and what its earlier executions have shown about it."""

    role: UnitRole
    namespace: MutableMapping[str, Any]
    usage: Usage
    batch: tuple[str, ...] = ()
    """The names that the loop binds."""
    after_backward: frozenset[str] = frozenset()
    """The names that are read after backward."""
    is_outermost: bool = False
    is_function: bool = False
    backwards: int = 0
    """The most in one execution."""
    parts: int = 1
    closed_loop: ClosedLoop | None = None
    long_containers: LongContainers = field(default_factory=LongContainers)
    has_trained: bool = False
    is_epoch: bool | None = None
    has_inner: bool = False
    idle_executions: int = 0
    activity_seen: int = 0


class RestartAttempt(BaseException):
    """Ends an attempt of `execution` from inside, just after backward. `then` prepares the next."""

    def __init__(self, execution: object, then: Callable[[], None]) -> None:
        self.execution = execution
        self.then = then

"""The retry unit: a piece of the user's code that can be run again when memory runs out.

Usually that is the body of `for batch in loader:`. It can also be a whole cell, or a call of `run.step`.
"""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

from torchdebug.training.recovery.rerun.usage import Usage
from torchdebug.training.watch.loops import Loop


@dataclass(eq=False)
class RetryUnit:
    """The body of a loop, with what is needed to run it again."""

    loop: Loop
    namespace: MutableMapping[str, Any]
    usage: Usage
    batch: tuple[str, ...] = ()
    """The variables that the loop binds, which `--split` cuts."""
    after_backward: frozenset[str] = frozenset()
    """The variables that are assigned in the body and used after backward, which `--split` joins."""
    parts: int = 1
    """The number of parts into which each batch is split."""


class RestartAttempt(BaseException):
    """Ends an attempt of `execution` from inside, just after backward. `prepare_next` readies another."""

    def __init__(self, execution: object, prepare_next: Callable[[], None]) -> None:
        self.execution = execution
        self.prepare_next = prepare_next

"""What earlier steps showed about a module's call with given shapes."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

_MOST_LESSONS = 256


class Call(NamedTuple):
    kind: Hashable
    """What must be equal for two calls to be alike."""
    sizes: tuple[int, ...]
    """The dimensions of its tensor arguments."""


@dataclass(frozen=True)
class Lesson:
    need: int
    """The bytes that forward and backward take when nothing is recomputed."""
    overshoot: int
    """How far the true peak rose above the most that the planner saw: the loss, gradients and temporaries."""
    largest: int
    """The bytes of its largest result."""


class Lessons:
    def __init__(self) -> None:
        self._known: dict[Call, Lesson] = {}

    def about(self, call: Call) -> Lesson | None:
        """Its own lesson, or the smallest of a call that was no smaller in any dimension."""
        if lesson := self._known.get(call):
            return lesson
        larger = [lesson for other, lesson in self._known.items() if _covers(other, call)]
        return min(larger, key=lambda lesson: lesson.need, default=None)

    def add(self, call: Call, lesson: Lesson) -> None:
        self._known.pop(call, None)
        self._known[call] = lesson
        if len(self._known) > _MOST_LESSONS:
            del self._known[next(iter(self._known))]


def _covers(large: Call, small: Call) -> bool:
    alike = large.kind == small.kind and len(large.sizes) == len(small.sizes)
    return alike and all(one >= other for one, other in zip(large.sizes, small.sizes, strict=True))

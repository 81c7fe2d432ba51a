"""What earlier steps showed about a module's call with given shapes."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

_MOST_PROFILES = 256


class Call(NamedTuple):
    kind: Hashable
    """What must be equal for two calls to be alike."""
    sizes: tuple[int, ...]
    """The dimensions of its tensor arguments."""


@dataclass(frozen=True)
class MemoryProfile:
    """The memory that one call took in an earlier step."""

    need: int
    """The bytes that forward and backward take when nothing is recomputed."""
    overshoot: int
    """How far the true peak rose above the most that the planner saw: the loss, gradients and temporaries."""
    largest: int
    """The bytes of its largest result."""
    spared_in_loss: int
    """How much more it would need if its loss were not computed by chunks."""


class MemoryProfileCache:
    """The latest profiles by call, from which the planner predicts whether a step will fit."""

    def __init__(self) -> None:
        self._known: dict[Call, MemoryProfile] = {}

    def about(self, call: Call) -> MemoryProfile | None:
        """Return the call's own profile, or the smallest of a call that was no smaller in any dimension."""
        if profile := self._known.get(call):
            return profile
        larger = [profile for other, profile in self._known.items() if _covers(other, call)]
        return min(larger, key=lambda profile: profile.need, default=None)

    def add(self, call: Call, profile: MemoryProfile) -> None:
        self._known.pop(call, None)
        self._known[call] = profile
        if len(self._known) > _MOST_PROFILES:
            del self._known[next(iter(self._known))]


def _covers(large: Call, small: Call) -> bool:
    alike = large.kind == small.kind and len(large.sizes) == len(small.sizes)
    return alike and all(one >= other for one, other in zip(large.sizes, small.sizes, strict=True))

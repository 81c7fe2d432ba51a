"""Where the memory of a step goes, and what would lower it."""

from dataclasses import dataclass

WEIGHTS = "weights"
STATE = "optimizer state"
OTHER = "other"
GRADIENTS = "gradients"
ACTIVATIONS = "activations"
LOGITS = "logits and loss"
KINDS = WEIGHTS, STATE, OTHER, GRADIENTS, ACTIVATIONS, LOGITS
"""The kinds of memory, in the order in which the picture stacks them: the steadiest first."""

EVALUATION = "evaluation"
DATA = "waiting for data"
"""The label, in a run's times, of fetching batches."""


@dataclass(frozen=True)
class Moment:
    """The bytes in use, by kind, at one point of a step."""

    phase: str
    """`forward`, `loss`, `backward` or `update`."""
    sizes: tuple[int, ...]
    """In the order of `KINDS`. What had been moved to the host counts too."""


@dataclass(frozen=True)
class Timeline:
    """The highest step that was profiled, or the one that ran out of memory, as far as it got."""

    step: int
    moments: tuple[Moment, ...]
    phase: str
    module: str | None
    """The phase and the module at the peak, or at the failure."""
    wanted: int | None
    """What the operator that failed asked for. None if none did."""


@dataclass(frozen=True)
class Advice:
    action: str
    nbytes: int
    """By how much it would lower the peak."""


def in_words(phase: str, module: str | None) -> str:
    """Name a place in a step, as in `in backward, in blocks.3`."""
    if phase in ("loss", "update"):
        return f"in the {phase}"
    return f"in {phase}, in {module}" if module else f"in {phase}"

"""A fault in training that raised no error."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    kind: str
    """One of those in the manual, such as `uncleared_gradients`."""
    step: int
    message: str
    """What happens, and the fix."""

    def __str__(self) -> str:
        return f"Finding, step {self.step:,}: {self.message}"

"""How a run tells whoever is watching it."""

from typing import TYPE_CHECKING

from torchdebug.reports.decision import Decision

if TYPE_CHECKING:
    from torchdebug.training.engine import Run


class Listener:
    def started(self, run: "Run") -> None:
        """None of the user's code has run yet, and `ended` is sure to follow."""

    def stepped(self, run: "Run") -> None:
        """A step has ended. This is called for every step, so it must be quick."""

    def decided(self, run: "Run", decision: Decision) -> None:
        """Once for a decision, and again with its outcome."""

    def logged(self, run: "Run", line: str) -> None:
        """A line of `--log`."""

    def ended(self, run: "Run") -> None:
        """However the run ended. Torch is unpatched by now."""

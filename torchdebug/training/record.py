"""What a run has to say: its decisions, and sentences for its report."""

from collections.abc import Callable

from torchdebug.reports.decision import Decision

_MOST_DECISIONS = 1000


class Record:
    def __init__(self, on_decision: Callable[[Decision], None]) -> None:
        self.decisions: list[Decision] = []
        self.notes: dict[str, str] = {}
        self.error_notes: dict[str, str] = {}
        """Those that also belong in the report of an error."""
        self._on_decision = on_decision

    def note(self, sentence: str, *, topic: str | None = None, in_error: bool = False) -> None:
        """A later note on the same topic replaces the earlier."""
        self.notes[topic or sentence] = sentence
        if in_error:
            self.error_notes[topic or sentence] = sentence

    def decide(self, decision: Decision, *, replacing: Decision | None = None) -> None:
        earlier = [each for each in self.decisions if each is not replacing]
        self.decisions = [*earlier, decision][-_MOST_DECISIONS:]
        self._on_decision(decision)

"""What a run has to say: its decisions, its findings, and sentences for its report."""

from dataclasses import replace

from torchdebug.reports.decision import Decision
from torchdebug.reports.finding import Finding
from torchdebug.training.events import Subscribers

_MOST_DECISIONS = 1000


class DecisionLog:
    def __init__(self, subscribers: Subscribers) -> None:
        self.decisions: list[Decision] = []
        self.findings: list[Finding] = []
        self.notes: dict[str, str] = {}
        self.error_notes: dict[str, str] = {}
        """The notes that also belong in the report of an error."""
        self._subscribers = subscribers

    def note(self, sentence: str, *, topic: str | None = None, in_error: bool = False) -> None:
        """Add a sentence to the report. A later note on the same topic replaces the earlier."""
        self.notes[topic or sentence] = sentence
        if in_error:
            self.error_notes[topic or sentence] = sentence

    def count_repeat(self, decision: Decision) -> Decision:
        """Count a decision that has been made again, without telling anyone. Return its new record."""
        counted = replace(decision, repeats=decision.repeats + 1)
        self.decisions = [counted if each is decision else each for each in self.decisions]
        return counted

    def find(self, finding: Finding) -> None:
        self.findings.append(finding)
        for each in self._subscribers:
            each.found(finding)

    def decide(self, decision: Decision, *, replacing: Decision | None = None) -> None:
        earlier = [each for each in self.decisions if each is not replacing]
        self.decisions = [*earlier, decision][-_MOST_DECISIONS:]
        for each in self._subscribers:
            each.decided(decision)

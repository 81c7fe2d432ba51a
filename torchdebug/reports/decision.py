"""Why a run did or did not try again after running out of memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torchdebug._util.sizes import format_size
from torchdebug._util.text import counted
from torchdebug.reports.timeline import EVALUATION


@dataclass(frozen=True)
class Condition:
    holds: bool
    statement: str
    reason: str = ""

    def __str__(self) -> str:
        return f"{'yes' if self.holds else 'no':5}{self.statement}" + f" ({self.reason})" * bool(self.reason)


@dataclass(frozen=True)
class Decision:
    step: int
    phase: str
    module: str | None
    wanted: int | None
    in_use: int
    capacity: int
    conditions: tuple[Condition, ...]
    action: str
    outcome: str = ""
    """Empty while the retry is under way, and where there is none."""
    retried: bool = False
    certain: bool = True
    """False where the error only suggests that memory ran out."""
    rank: int | None = None
    repeats: int = 0
    """How many times the same decision was made again later."""
    layer: str | None = None
    """The name that reports give to `module`, which is a path. None if the model is not known."""

    def __str__(self) -> str:
        who = "" if self.rank is None else f" on rank {self.rank}"
        what = "out of memory" if self.certain else "possibly out of memory"
        where = f", in {self.layer or self.module}" if self.module else ""
        wanted = "" if self.wanted is None else f"wanted {format_size(self.wanted)}; "
        use = f"{format_size(self.in_use)} of {format_size(self.capacity)} in use"
        when = f"Step {self.step}"
        if self.phase == EVALUATION:
            when = f"After step {self.step - 1}" if self.step > 1 else "Before step 1"
        lines = [f"{when}: {what}{who} in {self.phase}{where} ({wanted}{use})"]
        lines += [f"  {condition}" for condition in self.conditions]
        again = f" (and {counted(self.repeats, 'time')} more)" * bool(self.repeats)
        lines.append(f"  -> {self.action}" + f": {self.outcome}" * bool(self.outcome) + again)
        return "\n".join(lines)


def without_repeats(decisions: Iterable[Decision]) -> Iterator[Decision]:
    """Leave out of each decision the conditions that an earlier one has answered in the same way."""
    answered: set[tuple[bool, str]] = set()
    for decision in decisions:
        new = tuple(each for each in decision.conditions if (each.holds, each.statement) not in answered)
        answered.update((each.holds, each.statement) for each in new)
        yield replace(decision, conditions=new)

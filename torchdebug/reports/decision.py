"""Why a run did or did not try again after running out of memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torchdebug._util.sizes import format_size
from torchdebug._util.text import counted
from torchdebug.reports.timeline import EVALUATION

# A smaller share of the capacity explains nothing.
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class Condition:
    """One thing that had to be true for a run to go on, shown as a line that starts with yes or no."""

    holds: bool
    statement: str
    reason: str = ""

    def __str__(self) -> str:
        line = f"{'yes' if self.holds else 'no':5}{self.statement}"
        return f"{line} ({self.reason})" if self.reason else line


@dataclass(frozen=True)
class Decision:
    """One time that memory ran out: where, what was checked, and what was done. Sizes are in bytes."""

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
    cached: int = 0
    """What a GPU's allocator had reserved beside `in_use`, in pieces too small for the request."""
    outside: int = 0
    """What CUDA itself and other processes took of a GPU."""

    def __str__(self) -> str:
        who = "" if self.rank is None else f" on rank {self.rank}"
        what = "out of memory" if self.certain else "possibly out of memory"
        where = f", in {self.layer or self.module}" if self.module else ""
        wanted = "" if self.wanted is None else f"wanted {format_size(self.wanted)}; "
        use = ", ".join(self._uses())
        when = f"Step {self.step}"
        if self.phase == EVALUATION:
            when = f"After step {self.step - 1}" if self.step > 1 else "Before step 1"
        lines = [f"{when}: {what}{who} in {self.phase}{where} ({wanted}{use})"]
        lines += [f"  {condition}" for condition in self.conditions]
        action = f"{self.action}: {self.outcome}" if self.outcome else self.action
        if self.repeats:
            action += f" (and {counted(self.repeats, 'time')} more)"
        return "\n".join([*lines, f"  -> {action}"])

    def _uses(self) -> Iterator[str]:
        """Yield what was in use and, if that leaves room for the request, what took the rest."""
        yield f"{format_size(self.in_use)} of {format_size(self.capacity)} in use"
        room = self.capacity - self.in_use - (self.wanted or 0)
        least = _LEAST_SHARE * self.capacity
        if room >= 0 and self.cached > least:
            yield f"{format_size(self.cached)} cached in smaller pieces"
        if room >= self.cached and self.outside > least:
            yield f"{format_size(self.outside)} held outside PyTorch"


def without_repeats(decisions: Iterable[Decision]) -> Iterator[Decision]:
    """Leave out of each decision the conditions that an earlier one has answered in the same way."""
    answered: set[tuple[bool, str]] = set()
    for decision in decisions:
        new = tuple(each for each in decision.conditions if (each.holds, each.statement) not in answered)
        answered.update((each.holds, each.statement) for each in new)
        yield replace(decision, conditions=new)

"""What a training run knew when an error left it, carried on the exception for the error report."""

from dataclasses import dataclass

from torchdebug.reports.decision import Decision
from torchdebug.reports.timeline import EVALUATION

BETWEEN_STEPS = "the code around the steps"

_ATTRIBUTE = "_torchdebug_run_context"


@dataclass(frozen=True)
class RunContext:
    step: int
    """The step that failed, counted from 1."""
    phase: str
    decisions: tuple[Decision, ...] = ()
    """Those about the unit that failed."""
    notes: tuple[str, ...] = ()
    """Sentences for the end of the report."""
    memory: tuple[str, ...] = ()
    """If memory ran out, sentences on where it went and what would help."""

    def place(self) -> str:
        """Empty before the first step."""
        if self.phase == EVALUATION and self.step > 1:
            return f"in evaluation, after step {self.step - 1}"
        if self.phase not in (BETWEEN_STEPS, EVALUATION):
            return f"in step {self.step} (counted from 1), in {self.phase}"
        return f"after step {self.step - 1}" * (self.step > 1)

    def attach(self, error: BaseException) -> None:
        vars(error)[_ATTRIBUTE] = self

    @staticmethod
    def of(error: BaseException) -> "RunContext | None":
        context = vars(error).get(_ATTRIBUTE)
        return context if isinstance(context, RunContext) else None

"""What a training run knew when an error left it, carried on the exception for the error report."""

from dataclasses import dataclass

from torchdebug.reports.decision import Decision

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

    def attach(self, error: BaseException) -> None:
        vars(error)[_ATTRIBUTE] = self

    @staticmethod
    def of(error: BaseException) -> "RunContext | None":
        context = vars(error).get(_ATTRIBUTE)
        return context if isinstance(context, RunContext) else None

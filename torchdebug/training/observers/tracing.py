"""`--trace`: remembering each operation's module and line, a step at a time."""

from torchdebug.errors.trace import Tracer
from torchdebug.reports.run import StepRecord
from torchdebug.training.events import Around, Observer


class Tracing(Observer):
    def __init__(self) -> None:
        self._tracer = Tracer()

    def around_run(self) -> Around:
        return self._tracer

    def step_ended(self, record: StepRecord) -> None:
        self._tracer.next_step()

    def rewound(self) -> None:
        self._tracer.next_step()

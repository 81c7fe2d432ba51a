"""Watches for memory that grows from step to step."""

from typing import Any

from torchdebug.memory.leaks import LeakWatch
from torchdebug.memory.moved import moved_bytes
from torchdebug.reports.finding import Leak
from torchdebug.reports.run import StepRecord
from torchdebug.training.events import Observer
from torchdebug.training.state import RunState


class LeakCheck(Observer):
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._watch: LeakWatch | None = None
        self._leak: Leak | None = None
        self._transient = 0
        """The bytes that the latest step used at its peak, and freed again."""

    def step_ended(self, record: StepRecord) -> None:
        if record.allocated is not None and record.peak is not None:
            self._watch = self._watch or LeakWatch(self._state.namespace, self._state.monitor.meter)
            self._watch.record(record.step, record.allocated + moved_bytes())
            self._transient = record.peak - record.allocated

    def run_ended(self, error: BaseException | None) -> None:
        if self._watch is not None:
            self._leak = self._watch.verdict(
                limit=self._state.monitor.limit, transient=self._transient, error=error
            )

    def report_fields(self) -> dict[str, Any]:
        return {"leak": self._leak}

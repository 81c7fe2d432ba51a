"""Watches for memory that grows from step to step."""

from collections import Counter
from dataclasses import replace
from typing import Any

from torchdebug._introspect.module_paths import modules_in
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
        self._first_step = 0
        self._first_hooks: Counter[str] = Counter()

    def step_ended(self, record: StepRecord) -> None:
        if record.allocated is not None and record.peak is not None:
            if self._watch is None:
                self._watch = LeakWatch(self._state.namespace, self._state.monitor.meter)
                self._first_step = record.step
                self._first_hooks = self._count_hooks()
            self._watch.record(record.step, record.allocated + moved_bytes())
            self._transient = record.peak - record.allocated

    def run_ended(self, error: BaseException | None) -> None:
        if self._watch is not None:
            self._leak = self._watch.verdict(
                limit=self._state.monitor.limit, transient=self._transient, error=error
            )
        if self._leak is not None:
            self._leak = replace(self._leak, hooked_layer=self._hooked_layer())

    def report_fields(self) -> dict[str, Any]:
        return {"leak": self._leak}

    def _hooked_layer(self) -> str:
        """Return the name of a layer that has gained a hook in each step, or ""."""
        steps = self._state.steps.count - self._first_step
        gained = self._count_hooks() - self._first_hooks
        return next((name for name, count in gained.most_common(1) if count >= steps), "")

    def _count_hooks(self) -> Counter[str]:
        models = self._state.models
        counts: Counter[str] = Counter()
        for model in models.known():
            for _, module in modules_in(model):
                tables = [table for name, table in vars(module).items() if name.endswith("_hooks")]
                count = sum(len(table) for table in tables if isinstance(table, dict))
                if count and (place := models.path_of(module)) is not None:
                    counts[models.name_of(place)] = count
        return counts

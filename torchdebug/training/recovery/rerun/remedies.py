"""What can be changed before a unit is retried, from the cheapest. A remedy stays in force for the run.

To add one, subclass `Remedy` and list it in `_REMEDIES`.
"""

from abc import ABC, abstractmethod

from torchdebug._torch_private.training import is_batch_norm
from torchdebug._util.sizes import format_size
from torchdebug._util.text import listed
from torchdebug.memory.meter import USABLE_SHARE, Meter
from torchdebug.reports.decision import Condition, Decision
from torchdebug.training.recovery.rerun.execution import UnitExecution
from torchdebug.training.recovery.resume.room import RESET_IS_ENOUGH


class Remedy(ABC):
    condition: str
    """What a decision to give up says did not hold."""

    def __init__(self, execution: UnitExecution) -> None:
        self.execution = execution
        self.state = execution.state
        self.step = execution.mark.steps + 1

    @abstractmethod
    def why_not(self) -> str:
        """Return why it cannot help, or an empty string if it can."""

    @abstractmethod
    def apply(self) -> str:
        """Return the words that follow "retry"."""


class CheckpointEverything(Remedy):
    condition = "more checkpointing is possible"

    def why_not(self) -> str:
        return self.execution.checkpointing.why_not_more()

    def apply(self) -> str:
        self.execution.checkpointing.checkpoint_everything()
        self.state.log.note(
            f"From step {self.step} on, everything was checkpointed, as with --checkpoint all."
        )
        return "with more checkpointing"


class SplitBatch(Remedy):
    condition = "the batch can be split"

    def why_not(self) -> str:
        execution = self.execution
        if not self.state.options.split:
            return "--split allows it, at the cost of exact results"
        if execution.ranks.rank is not None:
            return "ranks cannot split their batches by themselves"
        if execution.unit.loop.most_backwards > 1 or execution.iteration.backwards > 1:
            return "the step has more than one backward"
        if not execution.batch_rows:
            return "the loop's variables hold no tensors"
        if execution.unit.parts >= self._most_parts():
            return "its parts cannot be smaller"
        savepoint = execution.savepoint
        if savepoint and not savepoint.snapshot and savepoint.gradients.holds_failed_work():
            return "accumulated gradients hold some of it already; --snapshot step keeps a copy"
        return ""

    def apply(self) -> str:
        unit = self.execution.unit
        # One more at a time up to 8, and then a quarter more.
        unit.parts = min(unit.parts + max(1, unit.parts // 4), self._most_parts())
        note = (
            f"From step {self.step} on, each batch was split into {unit.parts} parts, so results are not "
            "bit-identical. This assumes that the loss is a mean over the batch. What comes before backward "
            "runs once for each part, and Python numbers made there are the last part's."
        )
        if norms := self._batch_norms():
            norms = [self.state.models.name_at(path) or path for path in norms]
            note += f" BatchNorm statistics now come from a part, in {listed(norms)}."
        self.state.log.note(note, topic="split")
        return f"with the batch split into {unit.parts} parts"

    def _most_parts(self) -> int:
        least_rows = 2 if self._batch_norms() else 1  # A single row has no variance.
        return self.execution.batch_rows // least_rows

    def _batch_norms(self) -> list[str]:
        # None is seen to train on a torch whose module calls cannot be watched.
        models = self.state.models.trained().values() or self.state.models.known()
        modules = (pair for model in models for pair in model.named_modules())
        return [path for path, module in modules if is_batch_norm(module) and module.training]


_REMEDIES = (CheckpointEverything, SplitBatch)


class Remedies:
    """The remedies for one execution. A cache reset comes before each, and may be enough by itself."""

    def __init__(self, execution: UnitExecution) -> None:
        self._execution = execution
        self._remedies = [kind(execution) for kind in _REMEDIES]
        self._has_retried = False

    def any_left(self) -> bool:
        """This is always true before the first retry, because another process may have freed memory."""
        return not self._has_retried or bool(self.usable())

    def apply_next(
        self, decision: Decision, meter: Meter, *, was_reset: bool, is_last: bool
    ) -> tuple[Condition, str]:
        """Return whether the reset should do, and the remedy in words. The last attempt gets them all."""
        if was_reset:  # Resuming has already tried that.
            self._has_retried = True
        condition = self._reset(decision, meter)
        self._has_retried = True
        if condition.holds:
            return condition, "after a cache reset"
        usable = self.usable()
        chosen = usable if is_last else usable[:1]
        applied = [remedy.apply() for remedy in chosen]
        return condition, applied[-1] if applied else "as it is, in case memory has been freed"

    def usable(self) -> list[Remedy]:
        return [remedy for remedy in self._remedies if not remedy.why_not()]

    def obstacles(self) -> list[Condition]:
        """Return why each remedy is not usable, with the option that would allow it."""
        return [Condition(False, each.condition, each.why_not()) for each in self._remedies]

    def _reset(self, decision: Decision, meter: Meter) -> Condition:
        """Reset the caches, and judge whether the allocation that failed would fit now."""
        monitor = self._execution.state.monitor
        reset = monitor.reset(decision.step, after_failure=True)
        garbage = max(0, min(self._execution.start_allocated, reset.before.allocated) - reset.after.allocated)
        wanted = decision.in_use // 10 if decision.wanted is None else decision.wanted
        share = 1 if reset.device == "cpu" else USABLE_SHARE
        room = monitor.obtainable(meter) * share
        is_enough = not self._has_retried and decision.in_use - garbage + wanted <= room
        freed = garbage if reset.device == "cpu" else reset.freed
        reason = "it has been tried" if self._has_retried else f"it freed {format_size(freed)}"
        return Condition(is_enough, RESET_IS_ENOUGH, reason)

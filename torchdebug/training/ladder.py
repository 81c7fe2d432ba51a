"""The remedies for running out of memory, from the cheapest. A run stays on the rung that worked."""

from typing import TYPE_CHECKING

from torchdebug._sizes import format_size
from torchdebug._text import listed
from torchdebug._torch_private.training import is_batch_norm
from torchdebug.reports.decision import Condition, Decision
from torchdebug.reports.reset import DeviceReset

if TYPE_CHECKING:
    from torchdebug.training.turn import Turn

_FIRST_PARTS, _MORE_PARTS = 2, 4
# A step that fills more of a GPU than this loses the rest to gaps of its own making.
_USABLE_SHARE = 0.9


class Ladder:
    def __init__(self, turn: "Turn") -> None:
        self._turn, self._run = turn, turn.run
        self._has_retried = False

    def has_rung(self) -> bool:
        """One attempt is always worth it: another process may have let go."""
        return (
            not self._has_retried or self._can_checkpoint() or self._can_offload() or not self._why_no_split()
        )

    def climb(self, decision: Decision, reset: DeviceReset, *, is_last: bool) -> tuple[Condition, str]:
        """Take the next rung. Returns whether the reset was enough, and the remedy in words."""
        scopes = self._run.scopes
        garbage = max(0, min(self._turn.start_allocated, reset.before.allocated) - reset.after.allocated)
        wanted = decision.in_use // 10 if decision.wanted is None else decision.wanted
        monitor = self._run.monitor
        room = monitor.obtainable() * (1 if reset.device == "cpu" else _USABLE_SHARE)
        is_enough = not self._has_retried and decision.in_use - garbage + wanted <= room
        freed = garbage if reset.device == "cpu" else reset.freed
        reason = "it has been tried" if self._has_retried else f"it freed {format_size(freed)}"
        condition = Condition(is_enough, "a cache reset is enough", reason)
        self._has_retried = True
        if is_enough:
            return condition, "after a cache reset"
        can_split, step = not self._why_no_split(), self._turn.mark.steps + 1
        if self._can_checkpoint():
            scopes.mode = "all"
            self._run.record.note(
                f"From step {step} on, everything was checkpointed, as with --checkpoint all."
            )
            if not (is_last and can_split):
                return condition, "with more checkpointing"
        if self._can_offload() and not (is_last and can_split):
            scopes.offloads = True
            self._run.record.note(
                f"From step {step} on, saved tensors were moved to the host, which is slow."
            )
            return condition, "with saved tensors moved to the host"
        if can_split:
            return condition, f"with the batch split into {self._split(step, is_last)} parts"
        return condition, "as it is, in case memory has been freed"

    def missing_rungs(self) -> list[Condition]:
        """For a decision to give up: the remedies that options could open."""
        if not self._has_retried or self.has_rung():
            return []
        scopes = self._run.scopes
        reason = "it is all on" if scopes.could_open else "no module suits it"
        reason = "--checkpoint is off" if scopes.mode == "off" else reason
        return [
            Condition(False, "more checkpointing is possible", reason),
            Condition(False, "the batch can be split", self._why_no_split()),
        ]

    def _can_checkpoint(self) -> bool:
        return self._run.scopes.mode == "fit" and self._run.scopes.could_open

    def _can_offload(self) -> bool:
        return self._run.monitor.meter.device.type in ("cuda", "xpu") and not self._run.scopes.offloads

    def _why_no_split(self) -> str:
        turn = self._turn
        if not self._run.options.split:
            return "--split allows it, at the cost of exact results"
        if self._run.ranks.rank is not None:
            return "ranks cannot split their batches by themselves"
        if turn.site.backwards > 1 or turn.backwards > 1:
            return "the step has more than one backward"
        if not turn.rows:
            return "the loop's variables hold no tensors"
        if turn.site.parts >= self._most_parts():
            return "its parts cannot be smaller"
        if turn.savepoint and not turn.has_snapshot and turn.savepoint.gradients.holds_failed_work():
            return "accumulated gradients hold some of it already; --snapshot step keeps a copy"
        return ""

    def _most_parts(self) -> int:
        least_rows = 2 if self._batch_norms() else 1  # A single row has no variance.
        return self._turn.rows // least_rows

    def _split(self, step: int, is_last: bool) -> int:
        site = self._turn.site
        parts = _FIRST_PARTS if site.parts == 1 else site.parts * _MORE_PARTS
        site.parts = min(parts * _MORE_PARTS if is_last else parts, self._most_parts())
        note = (
            f"From step {step} on, each batch was split into {site.parts} parts, so results are not "
            "bit-identical. This assumes that the loss is a mean over the batch. What comes before backward "
            "runs once for each part, and Python numbers made there are the last part's."
        )
        if norms := self._batch_norms():
            noun = "module" if len(norms) == 1 else "modules"
            note += f" BatchNorm statistics now come from a part, in {noun} {listed(norms)}."
        self._run.record.note(note, topic="split")
        return site.parts

    def _batch_norms(self) -> list[str]:
        # None is seen to train on a torch whose module calls cannot be watched.
        models = self._run.models.trained().values() or self._run.models.known()
        modules = (pair for model in models for pair in model.named_modules())
        return [path for path, module in modules if is_batch_norm(module) and module.training]

"""One execution of a retry unit: its savepoint, what it has done so far, and going back to its start."""

import sys
from collections import Counter
from collections.abc import Callable
from traceback import walk_stack, walk_tb
from typing import NoReturn

from torchdebug._introspect.tensors import rows_in
from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.distributed.ranks import Ranks
from torchdebug.training.options import USUAL_RETRIES
from torchdebug.training.recovery.rerun.rollback.injected_faults import Triggers
from torchdebug.training.recovery.rerun.rollback.savepoint import Savepoint
from torchdebug.training.recovery.rerun.rollback.tensors import spell
from torchdebug.training.recovery.rerun.split import Split
from torchdebug.training.recovery.rerun.unit import RestartAttempt, RetryUnit, UnitRole
from torchdebug.training.state import RunState


class UnitExecution:
    """For a loop's body, this is one iteration with all its attempts.

    Creating it takes the savepoint, if an option needs one.
    """

    def __init__(
        self,
        unit: RetryUnit,
        state: RunState,
        checkpointing: Checkpointing,
        ranks: Ranks,
        savepoint: Savepoint | None = None,
    ) -> None:
        self.unit = unit
        self.state = state
        self.checkpointing = checkpointing
        self.ranks = ranks
        self.mark = state.steps.mark()
        self._epochs = state.epochs.count
        self.retries = state.options.retries_for(is_run_step=unit.is_function)
        """How often it may be run again after running out of memory."""
        self.savepoint = savepoint or self._take_savepoint()
        self.start_allocated = state.monitor.allocated() if self.savepoint else 0
        self.rows = rows_in({name: unit.namespace.get(name) for name in unit.batch if state.options.split})
        self.split: Split | None = None
        self.pending_restart: RestartAttempt | None = None
        """Remembered, since a bare `except` of the user's may swallow it."""
        self.updates: Counter[int] = Counter()
        """By the id of the optimizer."""
        self.backwards = 0
        self.draws_before = 0
        self.has_inner_update = False
        self.has_forward = False
        self.has_inner = False
        self.has_ended_steps = False
        self.had_prompt = False
        self.start_split()

    @property
    def is_step(self) -> bool:
        """Whether it is the innermost unit that trains."""
        unit = self.unit
        is_training = self.has_forward or self.backwards or self.updates or unit.has_trained
        return unit.role is UnitRole.STEP or (unit.role is UnitRole.UNKNOWN and bool(is_training))

    @property
    def is_like_epoch(self) -> bool:
        """Whether it has made several steps, or had a loop that did. A loop that only accumulates has not."""
        if self.unit.role is UnitRole.STEP:
            return False
        has_steps = self.has_inner and (self.has_inner_update or not self.state.models.has_optimizer())
        return has_steps or max(self.updates.values(), default=0) > 1

    @property
    def has_ended_epochs(self) -> bool:
        return self.state.epochs.count > self._epochs

    @property
    def spans_steps(self) -> bool:
        """Whether going back to its start means going back an epoch."""
        return self.unit.role is UnitRole.EPOCH or (
            self.unit.role is UnitRole.UNKNOWN and self.has_ended_steps
        )

    @property
    def wants_savepoint(self) -> bool:
        """`--compare` runs the first step again, and `--check-finite` offers `%replay`."""
        options = self.state.options
        is_compared = options.compare and not self.mark.steps
        return bool(self.retries) or is_compared or options.check_finite

    @property
    def has_snapshot(self) -> bool:
        return self.savepoint is not None and self.savepoint.collector.snapshot

    def why_not_restorable(self, error: BaseException | None = None) -> str | None:
        """Return why it cannot be rolled back, from where `error` was raised or else from here."""
        if self.updates and not self.has_snapshot:
            if self.spans_steps and self.unit.closed_loop:
                return self.unit.closed_loop.refusal()
            option = "epoch" if self.spans_steps else "step"
            return (
                f"weights have been updated since its start; --snapshot {option} keeps a copy to go back to"
            )
        if self.savepoint is None and not self.wants_savepoint:
            return f"no state was saved; --retries {USUAL_RETRIES} saves it before each step"
        if self.savepoint is None:
            return "no state was saved, as the loop had not trained before"
        self.savepoint.gradients.can_date_nodes = not self.state.models.runs_on_threads
        places = walk_stack(sys._getframe()) if error is None else walk_tb(error.__traceback__)
        return next(self.savepoint.why_not_restorable([frame for frame, _ in places]), None)

    def rewind(self) -> None:
        assert self.savepoint is not None
        self.ranks.rewind()
        self.savepoint.roll_back()
        self.updates.clear()
        self.backwards = 0
        self.has_inner = False
        self.has_ended_steps = False
        self.split = None
        self.state.epochs.count = self._epochs
        self.state.steps.rewind(self.mark)
        for label in self.savepoint.journal.cudnn_dropouts:
            self.state.log.note(
                f"cuDNN's dropout in {spell(label)} cannot be rewound, so a step that was run again drew new "
                "masks. They are as random as the old ones, but results are not bit-identical."
            )
        if self.had_prompt:
            undone = "was run again, which undid any change made at its debug_shell prompt"
            self.state.log.note(f"Step {self.mark.steps + 1} {undone}.", in_error=True)
        if self.savepoint.should_be_retaken():
            self._retake_savepoint(self.savepoint.exempt)

    def restart(self, then: Callable[[], None]) -> NoReturn:
        """End this attempt. `then` is called once its frames are gone, and another attempt follows."""
        self.pending_restart = RestartAttempt(self, then)
        raise RestartAttempt(self, then)  # Not the same one, which would pin the attempt's frames.

    def start_split(self) -> None:
        if self.unit.parts > 1:
            self.split = Split(self.unit.namespace, self.unit.batch, self.unit.parts)
            self.split.bind_part()

    def drop_savepoint(self) -> None:
        if self.savepoint is not None:
            self.savepoint.gradients.disarm_write_detector()
            self.savepoint = None

    def _retake_savepoint(self, exempt: Triggers) -> None:
        self.drop_savepoint()  # First, so that there are never two snapshots.
        self.savepoint = self._take_savepoint()
        assert self.savepoint is not None
        self.savepoint.exempt = exempt

    def _take_savepoint(self) -> Savepoint | None:
        unit = self.unit
        options = self.state.options
        if not self.wants_savepoint or unit.role is UnitRole.OUTER:
            return None
        if unit.role is UnitRole.EPOCH and not options.snapshots_epochs:
            return None
        is_step = unit.role is not UnitRole.EPOCH and not unit.has_inner
        is_epoch = unit.role is UnitRole.EPOCH or (
            unit.role is UnitRole.UNKNOWN and unit.is_epoch is not False
        )
        snapshot = (options.snapshot == "step" and is_step) or (options.snapshots_epochs and is_epoch)
        models = self.state.models
        savepoint = Savepoint(
            unit.namespace,
            unit.usage,
            snapshot=snapshot,
            replays_next=is_step,
            long_containers=unit.long_containers,
            earlier=models.surveys,
        )
        models.surveys = savepoint.collector.surveys
        models.register(savepoint.collector.models)
        return savepoint

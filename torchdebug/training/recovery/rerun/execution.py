"""One execution of a retry unit, with all its attempts: taking its savepoint, and going back to it."""

import sys
from collections.abc import Callable
from traceback import walk_stack, walk_tb
from typing import NoReturn

from torchdebug._introspect.frames import frames_of, is_top_level, library_of
from torchdebug._introspect.source import place_of, quoted
from torchdebug._introspect.tensors import rows_in
from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.distributed.ranks import Ranks
from torchdebug.training.options import USUAL_RETRIES
from torchdebug.training.recovery.rerun.rollback.savepoint import Savepoint
from torchdebug.training.recovery.rerun.rollback.tensors import spell
from torchdebug.training.recovery.rerun.split import Split
from torchdebug.training.recovery.rerun.unit import RestartAttempt, RetryUnit
from torchdebug.training.state import RunState
from torchdebug.training.watch.loops import Iteration, Role


class UnitExecution:
    """Adds to an iteration of a loop what is needed to run it again. The savepoint is taken at once."""

    def __init__(
        self,
        unit: RetryUnit,
        iteration: Iteration,
        state: RunState,
        checkpointing: Checkpointing,
        ranks: Ranks,
    ) -> None:
        self.unit = unit
        self.iteration = iteration
        self.state = state
        self.checkpointing = checkpointing
        self.ranks = ranks
        self.mark = state.steps.mark()
        self.retries = state.options.retries_for(is_run_step=unit.loop.is_function)
        """How often it may be run again after running out of memory."""
        self.savepoint = self._take_savepoint()
        self.start_allocated = state.monitor.allocated() if self.savepoint else 0
        self.batch_rows = 0
        if state.options.split:
            self.batch_rows = rows_in({name: unit.namespace.get(name) for name in unit.batch})
        self.split: Split | None = None
        self.pending_restart: RestartAttempt | None = None
        """Remembered, since a bare `except` of the user's may swallow it."""
        self.had_prompt = False
        self._has_late_state = False
        self.start_split()

    @property
    def wants_savepoint(self) -> bool:
        """`--compare` runs the first step again, and `--check-finite` offers `%replay`."""
        options = self.state.options
        is_compared = options.compare and not self.mark.steps
        return bool(self.retries) or is_compared or options.check_finite

    @property
    def has_snapshot(self) -> bool:
        return self.savepoint is not None and self.savepoint.snapshot

    def also_save(self, value: object) -> None:
        """Save a model or an optimizer that turns up during an attempt, unless it is saved already."""
        if self.savepoint is not None and id(value) not in self.savepoint.seen:
            self.savepoint.randomness.add_started_devices()
            self.savepoint.add(type(value).__name__, value)
            self._has_late_state = True

    def why_not_restorable(self, error: BaseException | None = None) -> str | None:
        """Return why it cannot be rolled back, from where `error` was raised or else from here."""
        iteration = self.iteration
        if is_in_trainer(error):
            return f"{_running_call(error)} runs its own loop, which cannot be rewound"
        if iteration.updates and not self.has_snapshot:
            option = "--snapshot epoch" if iteration.spans_steps else "--snapshot step"
            if iteration.spans_steps and not iteration.has_inner_training:
                call = _running_call(error)
                return f"{call} runs its own loop, and has updated the weights; {option} keeps a copy"
            return f"weights have been updated since its start; {option} keeps a copy to go back to"
        if self.savepoint is None and not self.wants_savepoint:
            return f"no state was saved; --retries {USUAL_RETRIES} saves it before each step"
        if self.savepoint is None:
            return "no state was saved, as the loop had not trained before"
        self.savepoint.gradients.can_date_nodes = not self.state.models.runs_on_threads
        return next(self.savepoint.why_not_restorable(has_drawn_batch=iteration.has_drawn_batch), None)

    def rewind(self) -> None:
        """Put the user's state, and the run's counts, back to the start of the iteration."""
        assert self.savepoint is not None
        self.ranks.rewind()
        self.savepoint.roll_back()
        self.iteration.start_over()
        self.split = None
        self.state.epochs.count = self.iteration.epochs_before
        self.state.steps.rewind(self.mark)
        for label in self.savepoint.cudnn_dropouts:
            self.state.log.note(
                f"cuDNN's dropout in {spell(label)} cannot be rewound, so a step that was run again drew new "
                "masks. They are as random as the old ones, but results are not bit-identical."
            )
        if self.had_prompt:
            undone = "was run again, which undid any change made at its debug_shell prompt"
            self.state.log.note(f"Step {self.mark.steps + 1} {undone}.", in_error=True)
        # A model that the attempt built is garbage now, and only a new savepoint lets go of it. But the old
        # one alone knows how much of the failed backward is in accumulated gradients.
        if self._has_late_state and not self.savepoint.gradients.carries_earlier_batches:
            self._has_late_state = False
            self.drop_savepoint()  # First, so that there are never two snapshots.
            self.savepoint = self._take_savepoint()

    def restart(self, prepare_next: Callable[[], None]) -> NoReturn:
        """End this attempt. `prepare_next` is called once its frames are gone, and another follows."""
        self.pending_restart = RestartAttempt(self, prepare_next)
        raise RestartAttempt(self, prepare_next)  # Not the same one, which would pin the attempt's frames.

    def start_split(self) -> None:
        if self.unit.parts > 1:
            self.split = Split(self.unit.namespace, self.unit.batch, self.unit.parts)
            self.split.bind_part()

    def drop_savepoint(self) -> None:
        if self.savepoint is not None:
            self.savepoint.gradients.disarm_write_detector()
            self.savepoint = None

    def _take_savepoint(self) -> Savepoint | None:
        loop = self.unit.loop
        options = self.state.options
        if not self.wants_savepoint or loop.role is Role.OUTER:
            return None
        if loop.role is Role.EPOCH and not options.snapshots_epochs:
            return None
        may_be_step = loop.role is not Role.EPOCH and not loop.has_inner_training
        may_be_epoch = loop.role is Role.EPOCH or (loop.role is Role.UNKNOWN and loop.is_epoch is not False)
        snapshot = (options.snapshot == "step" and may_be_step) or (options.snapshots_epochs and may_be_epoch)
        savepoint = Savepoint(
            self.unit.namespace, self.unit.usage, snapshot=snapshot, saves_loaders=may_be_epoch
        )
        self.state.models.register(savepoint.models)
        return savepoint


def is_in_trainer(error: BaseException | None) -> bool:
    """Return whether `error`, or without one the caller, is inside the `fit` or `train` of a library."""
    stack = walk_stack(sys._getframe()) if error is None else walk_tb(error.__traceback__)
    loops = (frame for frame, _ in stack if frame.f_code.co_name in ("fit", "train"))
    return any(library_of(frame) not in (None, "torch", "torchdebug") for frame in loops)


def _running_call(error: BaseException | None) -> str:
    """Return the call, at the top level of the cell, from which `error` came."""
    for frame in frames_of(error.__traceback__ if error else None):
        if frame.library is None and is_top_level(frame.code):
            node = place_of(frame).node
            return quoted(node) if node else "a call"
    return "a call"

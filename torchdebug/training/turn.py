"""One turn of a site, through all its attempts."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from traceback import walk_stack, walk_tb
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, NoReturn

from torchdebug._exceptions import OptionError
from torchdebug._introspect.scripted import restore_message
from torchdebug._oom import out_of_memory
from torchdebug._torch_private.dispatch import last_failure
from torchdebug._torch_private.training import Backward
from torchdebug.training.closed_loop import ClosedLoop
from torchdebug.training.distributed.ranks import PeerOutOfMemory
from torchdebug.training.distributed.votes import END_OF_STEP
from torchdebug.training.recovery import Recovery
from torchdebug.training.rollback.gradients import InexactRetry
from torchdebug.training.rollback.injected_faults import triggers_of
from torchdebug.training.rollback.savepoint import Savepoint
from torchdebug.training.sites import CutShort, Role, Site, Stop
from torchdebug.training.split import Split, rows_in
from torchdebug.training.steps import BETWEEN, FORWARD

if TYPE_CHECKING:
    from torchdebug.training.engine import Run


class Turn:
    def __init__(self, run: "Run", site: Site, savepoint: Savepoint | None) -> None:
        self.run, self.site = run, site
        run.failed = None  # The user's own handler has dealt with it.
        run.end_complete_step()
        if site.role is Role.UNIT or site.is_function:
            run.begin_step()
        self.mark, self.epochs = run.steps.mark(), run.epochs.count
        if site.role is Role.UNIT or site.has_trained:
            run.ranks.before_unit()
        self.savepoint = savepoint or self._take_savepoint()
        self.start_allocated = run.monitor.allocated() if self.savepoint else 0
        batch = {name: site.namespace.get(name) for name in site.batch} if run.options.split else {}
        self.rows = rows_in(batch)
        self.split: Split | None = None
        self.recovery: Recovery | None = None
        self.then: Callable[[], None] | None = None
        """What to do before another attempt. It runs after the handler, which pins the failed frames."""
        self._cut_short: CutShort | None = None
        """Remembered, since a bare `except` of the user's may swallow it."""
        self.updates: Counter[int] = Counter()
        self.backwards = 0
        self.has_forward = self.has_inner = self._ended_steps = False
        self.start_split()

    @property
    def is_unit(self) -> bool:
        site = self.site
        is_training = self.has_forward or self.backwards or self.updates or site.has_trained
        return site.role is Role.UNIT or (site.role is Role.UNKNOWN and bool(is_training))

    @property
    def is_epoch(self) -> bool:
        if self.site.role is not Role.UNKNOWN:
            return self.site.role is Role.EPOCH
        repeats = max(self.updates.values(), default=0) > 1
        return self.run.epochs.count == self.epochs and (self.has_inner or repeats)

    @property
    def spans_steps(self) -> bool:
        """Whether going back to its start means going back an epoch."""
        return self.site.role is Role.EPOCH or (self.site.role is Role.UNKNOWN and self._ended_steps)

    @property
    def has_snapshot(self) -> bool:
        return self.savepoint is not None and self.savepoint.collector.snapshot

    def attempts(self) -> Iterator["Turn"]:
        while True:
            yield self
            if self.then is None:
                return
            self.then()
            self.then = None

    def __enter__(self) -> None:
        self.run.turns.append(self)
        self._cut_short = None
        if self.savepoint:
            self.savepoint.gradients.arm_write_detector()
        if self.site.role is Role.UNIT or self.site.is_function:
            self.run.steps.enter(FORWARD)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self.run.turns.pop()
        if self.savepoint:  # Now, as measuring memory breaks seals too.
            self.savepoint.gradients.disarm_write_detector()
        self._ended_steps = self.run.steps.count > self.mark.steps
        if (error := error or self._cut_short or self._wait_for_ranks()) is None:
            self._finish()
            return False
        if isinstance(error, PeerOutOfMemory) and self.is_unit:
            self.recovery = self.recovery or Recovery(self)
            self.then = self.recovery.on_peer_failure(error)
        elif isinstance(error, CutShort):
            self.then = error.then if error.turn is self else None
        elif isinstance(error, InexactRetry) and self.recovery:
            self.then = self.recovery.abandon(str(error))
        elif not isinstance(error, Stop):
            self._fail(error)
        return self.then is not None

    def before_backward(self, backward: Backward) -> None:
        if self.split is None:
            return
        if self.split.is_done or not backward.accumulates:
            raise OptionError(
                "--split works only on a step with one backward; leave it out and lower the batch size"
            )
        self.split.weigh(backward)

    def after_backward(self) -> None:
        if self.split and self.savepoint:
            self.split.end_part(list(self.savepoint.gradients.leaves.values()), self.site.after_backward)
            if not self.split.is_done:
                self.cut_short(self.split.bind_part)
        self.backwards += 1
        if self.recovery:
            self.recovery.after_backward()

    def cut_short(self, then: Callable[[], None]) -> NoReturn:
        self._cut_short = CutShort(self, then)
        raise CutShort(self, then)  # Not the same one, which would pin the attempt's frames.

    def note_update(self, optimizer: object) -> None:
        if self._cut_short:
            self.cut_short(self._cut_short.then)
        self.updates[id(optimizer)] += 1
        is_innermost = self is self.run.turns[-1] and not self.has_inner
        if is_innermost and self.site.role is Role.UNKNOWN and not self.site.is_function:
            self.site.closed_loop = self.site.closed_loop or ClosedLoop.around_here()
            if self.updates[id(optimizer)] == 2 and self.run.options.retries:
                self.run.record.note(
                    self.site.closed_loop.note(
                        has_snapshot=self.has_snapshot, checkpoints=self.run.scopes.could_open
                    ),
                    topic="closed loop",
                )

    def note_updated(self) -> None:
        """There is no way back without a snapshot, so stop holding the old state."""
        if self.savepoint and not self.has_snapshot:
            self.savepoint.gradients.disarm_write_detector()
            self.savepoint = None

    def obstacle(self, error: BaseException | None = None) -> str | None:
        """Why this turn cannot be rolled back, from where `error` was raised or else from here."""
        if self.updates and not self.has_snapshot:
            if self.spans_steps and self.site.closed_loop:
                return self.site.closed_loop.refusal()
            option = "epoch" if self.spans_steps else "step"
            return (
                f"weights have been updated since its start; --snapshot {option} keeps a copy to go back to"
            )
        if self.savepoint is None:
            return "no state was saved, as the loop had not trained before"
        places = walk_stack(sys._getframe()) if error is None else walk_tb(error.__traceback__)
        frames: list[FrameType] = [frame for frame, _ in places]
        return next(self.savepoint.why_not_restorable(frames), None)

    def rewind(self) -> None:
        assert self.savepoint is not None
        self.run.ranks.rewind()
        self.savepoint.roll_back()
        self.updates.clear()
        self.backwards, self.has_inner, self._ended_steps, self.split = 0, False, False, None
        self.run.rewind(self.mark, self.epochs)

    def start_split(self) -> None:
        if self.site.parts > 1:
            self.split = Split(self.site.namespace, self.site.batch, self.site.parts)
            self.split.bind_part()

    def _take_savepoint(self) -> Savepoint | None:
        site, options = self.site, self.run.options
        if site.role is Role.OUTER or (site.role is Role.EPOCH and not options.snapshots_epochs):
            return None
        is_step = site.role is not Role.EPOCH and not site.has_inner
        is_epoch = site.role is Role.EPOCH or (site.role is Role.UNKNOWN and site.is_epoch is not False)
        snapshot = (options.snapshot == "step" and is_step) or (options.snapshots_epochs and is_epoch)
        savepoint = Savepoint(
            site.namespace,
            site.usage,
            snapshot=snapshot,
            replays_next=not site.has_inner and site.role is not Role.EPOCH,
        )
        self.run.meet_models(savepoint.collector.models)
        return savepoint

    def _wait_for_ranks(self) -> PeerOutOfMemory | None:
        """No rank leaves a step that another may yet have to take back."""
        try:
            if self.is_unit and not self.has_inner:
                self.run.ranks.vote(END_OF_STEP)
        except PeerOutOfMemory as unwinding:
            return unwinding
        return None

    def _fail(self, error: BaseException) -> None:
        run = self.run
        restore_message(error, last_failure())
        if self.split:
            self.split.return_gradients()
        if run.guard.undo_first_state(error):
            for turn in (*run.turns, self):
                turn.updates -= Counter([id(run.guard.under_way)])
            run.guard.end()
        if run.failed is None or run.failed[0] is not error:
            if not (self.is_unit or self.has_snapshot or self.site.is_outermost):
                return
            run.failed = error, self
        elif not self.has_snapshot or run.failed[1].has_snapshot:
            return  # A turn further in has had its say.
        if out_of_memory(error):
            if self.savepoint:
                self.savepoint.exempt |= triggers_of(error)
            self.recovery = self.recovery or Recovery(self)
            self.then = run.comparison.on_failure(self, error) or self.recovery.on_failure(error)
            if self.then is not None:
                run.failed = None

    def _finish(self) -> None:
        run, site = self.run, self.site
        self.savepoint = None
        has_trained = bool(self.backwards or self.updates or self.has_inner)
        if has_trained or site.role is Role.UNIT:
            run.end_complete_step()
            if not run.steps.is_open:
                run.steps.enter(BETWEEN)
        if self.recovery:
            self.recovery.on_success()
            self.recovery = None
        if has_trained:
            site.has_trained, site.backwards = True, max(site.backwards, self.backwards)
            site.is_epoch, site.has_inner = self.is_epoch, self.has_inner
            if run.turns:
                run.turns[-1].has_inner = True
            if site.is_epoch:
                run.end_epoch()
            if not site.is_function:  # The caller of a function is owed its result first.
                run.stop_if_done()

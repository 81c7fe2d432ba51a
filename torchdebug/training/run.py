"""A run: wiring its parts together, starting it, and ending it however it ends."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import TracebackType
from typing import Any

import torch

from torchdebug._torch_private import unavailable
from torchdebug._torch_private.dispatch import WATCHING
from torchdebug._torch_private.losses import CHUNKING
from torchdebug._torch_private.pointers import MOVING
from torchdebug._torch_private.sharing import CHECKPOINTING
from torchdebug._util.exceptions import OptionError
from torchdebug._util.oom import chain, is_sticky, out_of_memory
from torchdebug._util.text import plain_message
from torchdebug.memory.meter import meters
from torchdebug.reports.error import RunContext
from torchdebug.reports.run import Ending, RunReport
from torchdebug.reports.run_summary import memory_at_failure
from torchdebug.reports.timeline import EVALUATION
from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.distributed.ranks import Membership, Ranks
from torchdebug.training.events import Subscribers
from torchdebug.training.finite.stop import StopIfNotFinite
from torchdebug.training.observers import observers_for
from torchdebug.training.observers.readback import Readback
from torchdebug.training.observers.records import StepFigures
from torchdebug.training.options import Options
from torchdebug.training.output.listener import Listener, Progress, StepLog
from torchdebug.training.output.snapshot_writer import EpochSnapshots
from torchdebug.training.pausing.pauser import Host, Pauser
from torchdebug.training.recovery.optimizer.guard import UpdateGuard
from torchdebug.training.recovery.rerun.runner import RetryRunner
from torchdebug.training.recovery.resume.resumer import Resumer
from torchdebug.training.state import RunState
from torchdebug.training.state.models import devices_of
from torchdebug.training.state.steps import Stop
from torchdebug.training.watch.calls import StepCalls
from torchdebug.training.watch.hooks import Hooks
from torchdebug.training.watch.loaders import LoaderPasses
from torchdebug.training.watch.loops import Loops
from torchdebug.watched.kept_call import with_usual_switches

_HEADLINE_FEATURES = (CHECKPOINTING, WATCHING, CHUNKING, MOVING)
_LONGEST_ERROR = 2000
_WHAT_TO_INSTALL = "To have it, install one of torch's own builds from 2.12 to 2.16."


class Run:
    """One `%%train_step` cell or `TrainingRun` block. Entering it patches torch, and leaving it undoes that.

    `release_tracebacks` lets go of an earlier error's frames, when memory runs out. Without a `host` to give
    the user control, the run never pauses.
    """

    def __init__(
        self,
        options: Options,
        namespace: Mapping[str, Any],
        listener: Listener,
        release_tracebacks: Callable[[], object] | None = None,
        host: Host | None = None,
    ) -> None:
        self._subscribers = Subscribers()
        self.state = RunState(options, namespace, self._subscribers)
        self.state.monitor.release_tracebacks = release_tracebacks
        self._ranks = Ranks(retries=options.recovers)
        self._hooks = Hooks(self.state, self._subscribers)
        self.listener = listener
        self.pauser: Pauser | None = None
        self._subscribe(host)
        self._ending: Ending = "running"
        self._error: str | None = None
        self._seconds: float | None = None
        self._undo = ExitStack()
        self._caught: BaseException | None = None
        self._activity_when_caught = 0

    def _subscribe(self, host: Host | None) -> None:
        state = self.state
        options = state.options
        ranks = self._ranks
        checkpointing = Checkpointing(state)
        resumer = Resumer(state, checkpointing, lambda: ranks.rank)
        guard = UpdateGuard(state, resumer, lambda: ranks.rank)
        self.loaders = LoaderPasses(state)
        loops = Loops(state, self.loaders)
        self.retries = RetryRunner(state, loops, checkpointing, guard, resumer, ranks)
        self._subscribers.add(self.loaders, state.epochs, checkpointing, resumer, guard)
        self._subscribers.add(Membership(ranks, state.models.known), loops, self.retries)
        readback = Readback()
        figures = StepFigures(state, readback)
        self._subscribers.add(figures, *observers_for(state, checkpointing, self.loaders, readback))
        calls = StepCalls(options)
        if host is not None:
            self.pauser = Pauser(state, calls, figures, host, self._paused)
            self._subscribers.add(calls, self.pauser)
        if options.check_finite:  # After `checkpointing`, whose patches of the loss it wraps.
            self._subscribers.add(StopIfNotFinite(state, self.suspended))
        if options.folder:
            self._subscribers.add(EpochSnapshots(options.folder, state, lambda: ranks.rank))
        if options.log:
            self._subscribers.add(StepLog(self.listener))
        self._subscribers.add(self.listener)

    def __enter__(self) -> "Run":
        if Hooks.active is not None:
            raise OptionError("a training run is already active; use %%train_step or TrainingRun, not both")
        state = self.state
        with ExitStack() as stack:
            stack.enter_context(self._hooks.installed())
            stack.callback(state.monitor.close)
            device = self._likely_device()
            if device is not None:
                state.monitor.move_to(device)
            state.epochs.reset_caches()
            for each in self._subscribers:
                context = each.around_run()
                if context is not None:
                    stack.enter_context(context)
            self.listener.started(self)
            self._say_what_is_off()
            self._undo = stack.pop_all()
        state.steps.start_clock()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> bool:
        is_stop = isinstance(error, Stop)
        caught = self._caught if self._activity_when_caught == self.state.steps.activity else None
        try:
            self._conclude(None if is_stop else error or caught)
        finally:
            self._caught = None
            self._undo.__exit__(kind, error, traceback)
            self.listener.ended()
        return is_stop

    def error_caught(self, error: BaseException) -> None:
        """Note an error that `%run` has shown and swallowed. It ends the run, unless training follows."""
        self._caught = error
        self._activity_when_caught = self.state.steps.activity

    def suspended(self) -> AbstractContextManager[None]:
        """Inside the block torch is as it is without us, and the run sees and times nothing."""
        return self._hooks.suspended()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        with self.suspended(), with_usual_switches():
            try:
                self._ending = "paused"
                self.listener.paused()
                yield
            finally:
                self._ending = "running"
            self.listener.started(self)

    def before_first_step(self, action: Callable[[], object]) -> None:
        """Have `action` called, with the run suspended, when training is about to begin."""

        def act() -> None:
            with self.suspended():
                action()

        self.state.steps.before_first_step = act

    def progress(self) -> Progress:
        state = self.state
        return Progress(
            steps=state.steps.count,
            max_steps=state.options.max_steps,
            epochs=state.epochs.count,
            seconds=state.steps.seconds,
            peak=state.monitor.peak,
            rank=self._ranks.rank,
            has_trained=state.steps.activity > 0,
        )

    def report(self) -> RunReport:
        """Return the run so far as plain data."""
        state = self.state
        steps = state.steps
        monitor = state.monitor
        ending = self._ending
        if steps.is_stopped and ending in ("running", "finished"):
            ending = "stopped"
        return RunReport(
            ending=ending,
            error=self._error,
            device=monitor.meter.name,
            capacity=monitor.meter.capacity(),
            limit=monitor.limit,
            checkpoint=state.options.checkpoint,
            steps=steps.count,
            epochs=state.epochs.count,
            seconds=steps.seconds if self._seconds is None else self._seconds,
            peak=monitor.peak,
            reserved=monitor.reserved,
            resets=monitor.reset_count,
            freed=monitor.freed,
            history=tuple(steps.history.records),
            phases=steps.phases,
            evaluations=tuple(steps.evaluations),
            times=tuple(steps.clock.seconds.items()),
            is_scripts=self.listener.is_scripts,
            is_peak_sampled=monitor.meter.is_peak_sampled(),
            reset_history=tuple(monitor.resets),
            decisions=tuple(state.log.decisions),
            other_peaks=(*self._ranks.peaks, *monitor.other_peaks()),
            notes=tuple(state.log.notes.values()),
            **self._subscribers_fields(),
        )

    def _say_what_is_off(self) -> None:
        """Name the main features that this torch lacks. The report would come too late."""
        reasons = list(filter(None, map(unavailable, _HEADLINE_FEATURES)))
        if reasons:
            self.listener.logged(" ".join([*reasons, _WHAT_TO_INSTALL]))

    def _subscribers_fields(self) -> dict[str, Any]:
        return {name: value for each in self._subscribers for name, value in each.report_fields().items()}

    def _conclude(self, error: BaseException | None) -> None:
        """End the last step, and explain the error. Raise `PeerFailedError` for another rank's fault."""
        steps = self.state.steps
        monitor = self.state.monitor
        self._seconds = steps.seconds
        step = steps.count + 1
        phase = steps.phase
        steps.abandon_update()
        peak = max(monitor.peak, monitor.meter.read().peak) if steps.is_open else monitor.peak
        fault = self._ranks.leave(error, step, peak)
        cause = fault or error
        if cause is None:
            self._ending = "finished"
            self._end_steps(None)
            return
        # Lightning turns an interrupt into an exit.
        origin = cause.__context__ if isinstance(cause, SystemExit) else cause
        self._ending = "interrupted" if isinstance(origin, KeyboardInterrupt) else "failed"
        if self._ending == "failed":
            message = plain_message(cause)[:_LONGEST_ERROR]
            name = type(cause).__name__
            self._error = f"{name}: {message}" if message else name
        try:
            self._end_steps(cause)
        except Exception as ours:
            self.state.log.note(f"torchdebug could not finish its report: {ours!r}", in_error=True)
        self._context_of(cause, step, phase).attach(cause)
        if cause is not error:
            raise cause from None

    def _context_of(self, error: BaseException, step: int, phase: str) -> RunContext:
        """Return what the run has to add to the report of `error`."""
        log = self.state.log
        notes = list(log.error_notes.values())
        if out_of_memory(error) is None:
            return RunContext(step, phase, (), tuple(notes), ())
        report = self.report()
        if report.leak:
            notes.append(str(report.leak))
        decisions = tuple(each for each in log.decisions if each.step == step)
        return RunContext(step, phase, decisions, tuple(notes), tuple(memory_at_failure(report)))

    def _end_steps(self, error: BaseException | None) -> None:
        steps = self.state.steps
        if error is not None:
            if any(map(is_sticky, chain(error))):
                return
            if error is not self._caught:
                self.retries.error_left_run(error)
        ends_at_backward = not (steps.count and self.state.models.expects_updates)
        if steps.is_complete or (error is None and steps.has_backward and ends_at_backward):
            steps.end()
        steps.end_evaluation()
        if steps.activity or (error is not None and steps.phase == EVALUATION):
            self.state.monitor.read()
            for each in self._subscribers:
                each.run_ended(error)

    def _likely_device(self) -> torch.device | None:
        """Return the device that will be trained on, or None if the model may yet move to an accelerator."""
        devices = [device for model in self.state.models.known() for device in devices_of(model)]
        devices = devices or [meter.device for meter in meters()]
        accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
        if accelerators:
            return accelerators[0]
        return None if torch.accelerator.is_available() else torch.device("cpu")

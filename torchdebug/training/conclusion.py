"""Ending a run, however it ends, and making its report."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torchdebug._oom import chain, is_sticky, out_of_memory
from torchdebug.memory.leaks import LeakWatch
from torchdebug.memory.meter import Meter
from torchdebug.reports.decision import Condition
from torchdebug.reports.leak import Leak
from torchdebug.reports.run import Activations, RunReport, StepRecord
from torchdebug.reports.run_context import RunContext
from torchdebug.training.recovery import describe_failure

if TYPE_CHECKING:
    from torchdebug.training.engine import Run

_NO_SCOPE = (
    "Checkpointing needs a call of a module that has children or a forward of its own: "
    "call model(x), and not model.forward(x) or single layers."
)


class Observations:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self.activations: tuple[Activations, ...] = ()
        self.leak: Leak | None = None
        self.seconds: float | None = None
        self._namespace = namespace
        self._leaks: LeakWatch | None = None
        self._transient = 0

    def add_step(self, record: StepRecord, meter: Meter) -> None:
        if record.allocated is not None and record.peak is not None:
            self._leaks = self._leaks or LeakWatch(self._namespace, meter)
            self._leaks.record(record.step, record.allocated)
            self._transient = record.peak - record.allocated

    def judge_leak(self, limit: int | None, error: BaseException | None) -> None:
        if self._leaks is not None:
            self.leak = self._leaks.verdict(limit=limit, transient=self._transient, error=error)


def conclude(run: "Run", error: BaseException | None) -> None:
    """Raises `PeerFailedError` if the fault is another rank's."""
    run.observations.seconds = time.perf_counter() - run.started
    step, phase = run.steps.count + 1, run.steps.phase
    run.guard.abandon(step)
    fault = run.ranks.leave(
        error, step, max(run.monitor.peak, run.monitor.meter.read().peak * run.steps.is_open)
    )
    cause = fault or error
    if cause is not None:
        run.ending = "interrupted" if isinstance(cause, KeyboardInterrupt) else "failed"
    elif run.ending == "running":
        run.ending = "finished"
    try:
        _settle(run, cause)
    except Exception as ours:
        if cause is None:
            raise
        run.record.note(f"torchdebug could not finish its report: {ours!r}", in_error=True)
    if cause is not None:
        is_memory = out_of_memory(cause) is not None
        decisions = [each for each in run.record.decisions if each.step == step and is_memory]
        leaks = [str(run.observations.leak)] if run.observations.leak and is_memory else []
        RunContext(step, phase, tuple(decisions), (*run.record.error_notes.values(), *leaks)).attach(cause)
    if fault is not None and fault is not error:
        raise fault from None


def _settle(run: "Run", error: BaseException | None) -> None:
    if error is not None and any(map(is_sticky, chain(error))):
        return
    if error is not None and out_of_memory(error) and (run.failed is None or run.failed[0] is not error):
        outside = Condition(False, "the state can be restored", "it did not happen inside run.step")
        run.record.decide(describe_failure(run, error, outside))
    if run.steps.is_complete or (error is None and run.steps.has_backward and not run.steps.count):
        run.end_step()
    if not run.events:
        return
    run.monitor.read()
    run.epochs.end_run(is_whole=error is None)
    run.observations.judge_leak(run.monitor.limit, error)
    if (
        run.options.checkpoint == "all"
        and run.steps.count
        and not (run.scopes.could_open or run.scopes.has_refused)
    ):
        run.record.note(_NO_SCOPE)


def report_of(run: "Run") -> RunReport:
    monitor, observations = run.monitor, run.observations
    return RunReport(
        ending=run.ending,
        device=monitor.meter.name,
        capacity=monitor.meter.capacity(),
        limit=monitor.limit,
        checkpoint=run.options.checkpoint,
        steps=run.steps.count,
        epochs=run.epochs.count,
        seconds=time.perf_counter() - run.started if observations.seconds is None else observations.seconds,
        peak=monitor.peak,
        reserved=monitor.reserved,
        spared=run.scopes.spared,
        resets=monitor.reset_count,
        freed=monitor.freed,
        history=tuple(run.steps.history),
        phases=run.steps.phases,
        reset_history=tuple(monitor.resets),
        activations=observations.activations,
        decisions=tuple(run.record.decisions),
        comparison=tuple(run.comparison.trials.values()),
        other_peaks=(*run.ranks.peaks, *monitor.other_peaks()),
        leak=observations.leak,
        notes=tuple(run.record.notes.values()),
    )

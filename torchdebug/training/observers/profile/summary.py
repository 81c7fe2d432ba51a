"""Turns the profiled steps into fields of the `RunReport`: where the peak lay, and what would lower it."""

from dataclasses import dataclass, field
from typing import Any

from torchdebug.reports.timeline import ACTIVATIONS, EVALUATION, KINDS, OTHER, Advice, Timeline
from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.observers.profile.advice import advice_for
from torchdebug.training.observers.profile.batch_size import BatchEstimate
from torchdebug.training.observers.profile.stretch import ProfiledStep, Stretch
from torchdebug.training.state import RunState
from torchdebug.training.watch.loaders import LoaderPasses

# Memory is short if the peak is above the first share of the budget, and plentiful if it is below the second.
_SHORT_SHARE = 0.8
_ROOMY_SHARE = 0.6


@dataclass
class EvaluationMemory:
    """What is known of the run's evaluations, which are measured only as a whole."""

    at_rest: dict[str, int] = field(default_factory=dict)
    """The bytes by kind that were in use before the call with the largest input."""
    largest_input: int = 0
    needless_graph: int = 0
    """The bytes of the largest graph that a call in eval mode built, and that no backward used."""
    is_unfinished: bool = False
    """Whether the model's latest call is an evaluation that has not returned."""
    has_moved_to_host: bool = False


class Summary:
    """Keeps the step with the highest peak, and estimates the *plain* peak: that without torchdebug."""

    def __init__(self, state: RunState, checkpointing: Checkpointing, loaders: LoaderPasses) -> None:
        self.highest: ProfiledStep | None = None
        self.largest_input = 0
        """The number of elements in the largest input that has been profiled."""
        self.evaluation = EvaluationMemory()
        self.batch = BatchEstimate(state, checkpointing, loaders)
        self._state = state
        self._monitor = state.monitor
        self._checkpointing = checkpointing
        self._budget = 0
        self._plain_peak = 0
        self._peak_without_scopes = 0

    def note_pass(self, stretch: Stretch) -> None:
        """Add what torchdebug spared to the memory around the loss, when all activations would be alive."""
        start, end = stretch.phases.get("loss", (0, stretch.length))
        plain = int(stretch.total[max(0, start - 1) : end + 1].max()) + self._checkpointing.spared_by_loss
        self.note_plain_peak(plain)
        without_scopes = plain + self._checkpointing.spared_by_scopes
        self._peak_without_scopes = max(self._peak_without_scopes, without_scopes)

    def note_plain_peak(self, nbytes: int) -> None:
        self._plain_peak = max(self._plain_peak, nbytes)

    def note_step(self, step: ProfiledStep) -> None:
        self._budget = self._monitor.obtainable()
        self.batch.note_step(step, self._budget)
        if self.highest is None or step.peak >= self.highest.peak:
            self.highest = step

    def report_fields(self, wanted: int | None = None) -> dict[str, Any]:
        """If the run has ended for lack of memory, `wanted` is the size of the allocation that failed."""
        has_run_out = wanted is not None
        step = self.highest
        if step is None:
            if has_run_out and self.evaluation.is_unfinished:
                return {"is_short": True, "advice": (self._halving_evaluation(wanted),)}
            return {}
        peak = self._monitor.peak
        evaluation_peak = max((each.peak for each in self._state.steps.evaluations), default=0)
        budget = self._budget or self._monitor.obtainable()
        is_near_budget = max(peak, step.peak) > _SHORT_SHARE * budget
        is_exact = not self._monitor.meter.is_peak_sampled()
        is_highest = self.evaluation.is_unfinished or evaluation_peak >= peak > step.peak
        in_evaluation = is_highest and step.wanted is None and bool(self.evaluation.at_rest)

        fields = self._describe_peak(step, in_evaluation=in_evaluation)
        has_room = is_exact and peak < _ROOMY_SHARE * budget
        fields["could_be_faster"] = has_room and self._checkpointing.always_recomputes
        if has_run_out or is_near_budget or self._state.log.decisions:
            fields["is_short"] = True
            fields["advice"] = self._advice(step, wanted, in_evaluation=in_evaluation)
        if is_exact and not has_run_out:
            fields["plain_peak"] = self._estimate_plain_peak(step, evaluation_peak)
            # The peak of an evaluation leaves out what it moved to the host, so it says too little.
            if not (self.evaluation.is_unfinished or self.evaluation.has_moved_to_host):
                is_same_batch = self.evaluation.largest_input == self.largest_input
                fields |= self.batch.report_fields(evaluation_peak if is_same_batch else 0)
        return fields

    def _describe_peak(self, step: ProfiledStep, *, in_evaluation: bool) -> dict[str, Any]:
        """Say where the peak lay, or the step failed, and what the memory held at that moment."""
        if step.wanted is None:
            stretch = max(step.stretches, key=lambda each: each.peak)
            time = int(stretch.total.argmax())
        else:
            stretch = step.stretches[-1]
            time = stretch.length - 1
        place = stretch.phase_at(time), stretch.module_at(time)
        moments = tuple(moment for each in step.stretches for moment in each.moments())
        timeline = Timeline(step.number, moments, *place, step.wanted)
        breakdown = {kind: int(stretch.levels[kind][time]) for kind in KINDS}
        if in_evaluation:
            place = EVALUATION, None
            breakdown = dict.fromkeys(KINDS, 0) | self.evaluation.at_rest
            breakdown[ACTIVATIONS] = self._evaluation_activations()
        elif step.wanted is None:
            breakdown[OTHER] += max(0, self._monitor.peak - sum(breakdown.values()))
        return {"timeline": timeline, "peak_place": place, "breakdown": breakdown}

    def _estimate_plain_peak(self, step: ProfiledStep, evaluation_peak: int) -> int:
        plain_evaluation = evaluation_peak + self._checkpointing.spared_in_evaluation
        peaks = [self._plain_peak, step.peak, self._monitor.peak, plain_evaluation]
        if not self._checkpointing.has_stepped_aside:
            peaks.append(self._peak_without_scopes)
        for decision in self._state.log.decisions:
            wanted = decision.wanted or 0
            if decision.retried and wanted <= decision.capacity:
                peaks.append(decision.in_use + wanted)  # Plain torch would have needed both at once.
        return max(peaks)

    def _advice(self, step: ProfiledStep, wanted: int | None, *, in_evaluation: bool) -> tuple[Advice, ...]:
        if in_evaluation:
            advice = [self._halving_evaluation(wanted)]
        else:
            advice = list(advice_for(step, is_checkpointed=self._checkpointing.mode != "off"))
        if self.evaluation.needless_graph > 0:
            advice.append(Advice("evaluate under `torch.no_grad()`", self.evaluation.needless_graph))
        return tuple(sorted(advice, key=lambda each: -each.nbytes))

    def _evaluation_activations(self) -> int:
        return max(0, self._monitor.peak - sum(self.evaluation.at_rest.values()))

    def _halving_evaluation(self, wanted: int | None) -> Advice:
        return Advice("halve the evaluation's batch", (self._evaluation_activations() + (wanted or 0)) // 2)

"""Turns the profiled steps into fields of the `RunReport`: where the peak lay, and what would lower it."""

from dataclasses import dataclass, field
from typing import Any

from torchdebug.reports.timeline import ACTIVATIONS, EVALUATION, KINDS, OTHER, Advice, Timeline
from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.observers.profile.advice import advice_for, halving
from torchdebug.training.observers.profile.batch_size import BatchEstimate
from torchdebug.training.observers.profile.holders import HolderSurvey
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
    rows: int = 0
    one_call: int = 0
    """The bytes that the call with the largest input needed."""
    kept: int = 0
    """The most by which the memory between calls has grown within one evaluation."""
    needless_graph: int = 0
    """The bytes of the largest graph that a call in eval mode built, and that no backward used."""
    is_unfinished: bool = False
    """Whether the model's latest call is an evaluation that has not returned."""
    has_moved_to_host: bool = False
    _calls: int = 0
    _first_level: int = 0

    @property
    def accumulates(self) -> bool:
        """Whether what is kept from batch to batch outweighs a batch, so that its size hardly matters."""
        return self.kept > self.one_call > 0

    def note_call(self, in_use: int) -> None:
        """Growth counts from the second call, before which the first one's outputs may still be alive."""
        self._calls += 1
        if self._calls <= 2:
            self._first_level = in_use
        self.kept = max(self.kept, in_use - self._first_level)

    def end(self) -> None:
        self._calls = 0


class Summary:
    """Keeps the step with the highest peak, and estimates the *plain* peak: that without torchdebug."""

    def __init__(self, state: RunState, checkpointing: Checkpointing, loaders: LoaderPasses) -> None:
        self.highest: ProfiledStep | None = None
        self.largest_input = 0
        """The number of elements in the largest input that has been profiled."""
        self.evaluation = EvaluationMemory()
        self.holders = HolderSurvey(state)
        self.batch = BatchEstimate(state, checkpointing, loaders)
        self._state = state
        self._monitor = state.monitor
        self._checkpointing = checkpointing
        self._budget = 0
        self._plain_peak = 0
        self._peak_without_scopes = 0

    @property
    def is_near_budget(self) -> bool:
        peak = max(self._monitor.peak, self.highest.peak if self.highest else 0)
        return peak > _SHORT_SHARE * (self._budget or self._monitor.obtainable())

    def note_pass(self, stretch: Stretch) -> None:
        """Add what torchdebug spared to the memory around the loss, when all activations would be alive."""
        start, end = stretch.phases.get("loss", (0, stretch.length))
        plain = int(stretch.total[max(0, start - 1) : end + 1].max())
        logits = self._checkpointing.logits
        if logits is not None and self._checkpointing.spared_by_loss:
            # Torch's loss peaks in its backward. Copies that come before or after do not add to that.
            times = stretch.backward_of_loss()
            busiest = times.start + int(stretch.chunks(logits)[times].argmax())
            plain = max(plain, int(stretch.total[busiest]) + self._checkpointing.spared_by_loss)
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
            if has_run_out and self._state.steps.phase == EVALUATION:
                return self._when_short(self._evaluation_advice(wanted))
            return {}
        peak = self._monitor.peak
        evaluation_peak = max((each.peak for each in self._state.steps.evaluations), default=0)
        budget = self._budget or self._monitor.obtainable()
        is_exact = not self._monitor.meter.is_peak_sampled()
        has_filled_up = has_run_out and self.evaluation.accumulates and self._state.steps.phase == EVALUATION
        is_highest = self.evaluation.is_unfinished or has_filled_up or evaluation_peak >= peak > step.peak
        in_evaluation = is_highest and step.wanted is None and bool(self.evaluation.at_rest)

        fields = self._describe_peak(step, in_evaluation=in_evaluation)
        has_room = is_exact and peak < _ROOMY_SHARE * budget
        fields["could_be_faster"] = has_room and self._checkpointing.always_recomputes
        if has_run_out or self.is_near_budget or self._state.log.decisions:
            if in_evaluation:
                advice = self._evaluation_advice(wanted)
            else:
                advice = list(advice_for(step, is_checkpointed=self._checkpointing.mode != "off"))
            fields |= self._when_short(advice)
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
            # An update that fails gives back the state that it had begun to make.
            time = int(stretch.total.argmax()) if stretch is step.update else stretch.length - 1
        place = stretch.phase_at(time), stretch.module_at(time)
        moments = tuple(moment for each in step.stretches for moment in each.moments())
        timeline = Timeline(step.number, moments, *place, step.wanted)
        breakdown = {kind: int(stretch.levels[kind][time]) for kind in KINDS}
        if in_evaluation:
            place = EVALUATION, None
            breakdown = dict.fromkeys(KINDS, 0) | self.evaluation.at_rest
            breakdown[ACTIVATIONS] = self._evaluation_activations()
        if in_evaluation or step.wanted is None:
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

    def _when_short(self, advice: list[Advice]) -> dict[str, Any]:
        """Return the fields of a run that was short of memory, given the advice about its peak."""
        holders = self.holders.largest
        advice = advice + [Advice(each.remedy, each.nbytes) for each in holders if each.remedy]
        if self.evaluation.needless_graph > 0:
            advice.append(Advice("evaluate under `torch.no_grad()`", self.evaluation.needless_graph))
        return {
            "is_short": True,
            "holders": tuple((each.name, each.nbytes) for each in holders),
            "advice": tuple(sorted(advice, key=lambda each: -each.nbytes)),
        }

    def _evaluation_activations(self) -> int:
        evaluation = self.evaluation
        rise = max(0, self._monitor.peak - sum(evaluation.at_rest.values()))
        return min(rise, evaluation.one_call) if evaluation.accumulates else rise

    def _evaluation_advice(self, wanted: int | None) -> list[Advice]:
        if self.evaluation.accumulates:
            return []
        gain = (self._evaluation_activations() + (wanted or 0)) // 2
        return [Advice(halving("the evaluation's", self.evaluation.rows), gain)]

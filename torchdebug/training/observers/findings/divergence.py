"""Checks for a learning rate that is far too high.

Healthy losses rise too: in reinforcement learning, in a GAN, at an odd batch, or when a term is switched on.
They do not multiply step after step, unless the data does, as a series that is read in order may; and then
the updates stay small. A range test raises the rate until the loss diverges, on purpose.
"""

import math
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, pairwise, takewhile
from statistics import median, median_low

from torch.optim import Optimizer

from torchdebug._torch_private.training import Backward
from torchdebug.reports.run import StepRecord
from torchdebug.training.observers.findings.check import Check
from torchdebug.training.state.layers import LayerRecord, LayerSample

RATE_KINDS = ("diverging_loss", "large_updates")

_WINDOW = 100
_FIRST_STEPS = 3
_MOST_LATE = 16
_LEAST_THIRD = 3
_SUDDEN_STEPS = 6
_SUDDEN_RISE = 10
_SUDDEN_TOTAL = 1e4
_STEADY_RISE = 2
_STEADY_TOTAL = 1e3
_UNSTABLE_UPDATE = 0.1

_LEAST_MATRICES = 3
_LARGE_UPDATE = 2
_WORSE = 1.1
# A model with this many matrices has no such healthy start, so any rise of its loss will do.
_DEEP = 8
_STEPS_TO_WORSEN = 10


class DivergingLoss(Check):
    kind = "diverging_loss"

    def start(self) -> None:
        self._optimizers: set[int] = set()
        self._restart()

    def after_update(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._optimizers:  # The cell may have gone on to another model and loss.
            self._optimizers.add(id(optimizer))
            self._restart()

    def step_ended(self, record: StepRecord) -> None:
        self._catch_up()

    def after_backward(self, backward: Backward) -> None:
        self._catch_up()  # An accelerator's figures come late, and this must not come after the NaN.

    def run_ended(self, error: BaseException | None) -> None:
        self._catch_up()

    def rewound(self) -> None:
        if self._seen > self.steps.count:
            self._restart()

    def _catch_up(self) -> None:
        latest = reversed(self.steps.history.records[-_MOST_LATE:])
        unseen = list(takewhile(lambda record: record.step > self._seen, latest))
        for record in reversed(unseen):
            if record.loss is not None and math.isfinite(record.loss) and not self.is_done:
                self._seen = record.step
                self._add(record.step, record.loss)

    def _restart(self) -> None:
        self._seen = self.steps.count
        self._losses: deque[tuple[int, float]] = deque()
        self._has_asked_for_sample = False
        self._usual = 1.0
        """The highest loss that has left the window. It is at least 1, as small losses jump about."""

    def _add(self, step: int, loss: float) -> None:
        self._losses.append((step, loss))
        if len(self._losses) > _WINDOW:
            self._usual = max(self._usual, abs(self._losses.popleft()[1]))
        if loss < _STEADY_TOTAL * self._usual:
            return
        losses = [each for _, each in self._losses]
        if not _rises_suddenly(losses, self._usual):
            if not _rises_steadily(losses, self._usual):
                return
            if _has_small_updates(self.state.layers.samples):
                self._ask_for_sample()
                return
        if self.state.log.findings or is_range_test(self.steps.history.records):
            self.is_done = True
            return
        first_step, first = min(self._losses, key=lambda pair: pair[1])
        self.report(
            f"The loss diverges: it grew from {first:.3g} in step {first_step:,} to {loss:.3g}, on its way "
            f"to NaN. {_lower_the_rate(self.steps.history.records)}, scale the inputs and targets, or clip "
            "the gradients.",
            step,
        )

    def _ask_for_sample(self) -> None:
        """The latest one may be older than the rise. The forward of the next step may have begun already."""
        if not self._has_asked_for_sample:
            self._has_asked_for_sample = True
            self.state.layers.ask_for(self.steps.count + 2)


def _has_small_updates(samples: Sequence[LayerSample]) -> bool:
    """Return whether the latest sample shows updates, and all of them small beside the weights."""
    layers = samples[-1].layers if samples else []
    ratios = [each.update_ratio for each in layers if each.has_matrix and each.update_ratio is not None]
    return bool(ratios) and all(ratio < _UNSTABLE_UPDATE for ratio in ratios)


def _rises_suddenly(losses: list[float], usual: float) -> bool:
    """Return whether the last loss, and one just before it, each jumped far above all earlier ones."""
    highest = list(accumulate(map(abs, losses), max, initial=usual))
    if losses[-1] <= _SUDDEN_RISE * highest[-2]:
        return False
    recent = range(max(1, len(losses) - _SUDDEN_STEPS), len(losses) - 1)
    jumps = [index for index in recent if losses[index] > _SUDDEN_RISE * highest[index]]
    return bool(jumps) and losses[-1] > _SUDDEN_TOTAL * highest[jumps[0]]


def _rises_steadily(losses: list[float], usual: float) -> bool:
    """Return whether the recent losses rose from each third to the next, which one jump does not give."""
    usual = max(usual, *map(abs, losses[:_FIRST_STEPS]))
    high = list(takewhile(lambda loss: loss > usual, reversed(losses)))[::-1]
    third = len(high) // 3
    if third < _LEAST_THIRD:
        return False
    levels = [median(high[:third]), median(high[third:-third]), median(high[-third:])]
    is_rising = all(late > _STEADY_RISE * early for early, late in pairwise(levels))
    return is_rising and levels[-1] > _STEADY_TOTAL * usual


class LargeUpdates(Check):
    """Updates that are larger than the weights, after which the loss is worse than at the start.

    Weights that start tiny, such as the embeddings of a recommender, get such updates too, and improve.
    Those that start at zero, as half of LoRA's do, are left out.
    """

    kind = "large_updates"

    def layers_sampled(self, samples: Sequence[LayerSample]) -> None:
        records = self.steps.history.records
        from_zero: set[str] = set()
        for sample in samples:
            matrices = [each for each in sample.layers if each.has_matrix and each.name not in from_zero]
            from_zero.update(each.name for each in matrices if _is_zero(each))
            ratios = [each.update_ratio for each in matrices if each.update_ratio is not None]
            if len(ratios) < _LEAST_MATRICES or not _LARGE_UPDATE < median_low(ratios) < math.inf:
                continue
            start = records[0].loss
            following = [each for each in records if 0 < each.step - sample.step <= _STEPS_TO_WORSEN]
            worst = max((each.loss for each in following if each.loss is not None), default=0)
            margin = 1 if len(ratios) >= _DEEP else _WORSE
            if start is None or start <= 0 or not margin * start < worst < math.inf:
                continue
            if not (self.state.log.findings or is_range_test(records)):
                self.report(
                    f"The update of step {sample.step:,} was {median_low(ratios):.2g} times as large as the "
                    "weights of a typical layer, where a thousandth to a tenth is usual, and the loss rose "
                    f"from {start:.3g} to {worst:.3g}. {_lower_the_rate(records)}, or warm it up.",
                    samples[-1].step,
                )
            return


def _is_zero(layer: LayerRecord) -> bool:
    return layer.update_ratio is None and layer.grad_norm is not None


def is_range_test(records: Sequence[StepRecord]) -> bool:
    """Return whether the learning rate grows by the same factor at every step. A warm-up adds an amount."""
    rates = [record.lr for record in records[-_MOST_LATE:] if record.lr][-3:]
    growth = [late / early - 1 for early, late in pairwise(rates)]
    return len(growth) == 2 and growth[0] > 0 and math.isclose(*growth, rel_tol=1e-4)


def _lower_the_rate(records: Sequence[StepRecord]) -> str:
    rate = next((record.lr for record in reversed(records) if record.lr), None)
    return "Lower the learning rate" if rate is None else f"Lower the learning rate (now {rate:.3g})"

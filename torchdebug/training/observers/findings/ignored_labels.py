"""A cross-entropy whose labels are all the ignored one.

One batch, or one of several tasks, may have no labels. So every cross-entropy of the loss must be empty, for
several batches in a row or until it has made the loss NaN.
"""

from torch.autograd.graph import Node

from torchdebug.training.observers.findings.check import Check
from torchdebug.training.observers.findings.sample import (
    SampledBackward,
    is_cross_entropy,
    operation,
    source_of,
)

_BACKWARDS = 6
_MOST_LOSSES = 16


class IgnoredLabels(Check):
    kind = "ignored_labels"

    def start(self) -> None:
        self._streak = 0

    def before_sample(self, sample: SampledBackward) -> None:
        for node in _losses(sample)[:_MOST_LOSSES]:
            # A fused one also passes on zeros once the fit is perfect, which it is not at the start.
            if operation(node).startswith("NllLoss") or self._streak == self.steps.backwards:
                sample.watch(node)

    def after_sample(self, sample: SampledBackward) -> None:
        losses = set(_losses(sample))
        is_empty = bool(losses) and losses <= sample.blocked
        is_nan = is_empty and any(loss.isnan().any() for loss in sample.losses)
        is_zero = is_empty and not any(loss.any() for loss in sample.losses)
        self._streak = self._streak + 1 if is_zero else 0
        self.wants_sample = self._streak > 0
        if is_nan or self._streak == _BACKWARDS:
            batches, loss = ("this batch", "NaN") if is_nan else (f"the last {_BACKWARDS} batches", "0")
            self.report(
                f"Every label in {batches} is ignored by the cross-entropy (`ignore_index`, -100 by "
                f"default), so the loss is {loss} and teaches nothing. Check how the labels are masked, and "
                "that truncation does not cut off the answer."
            )

    def rewound(self) -> None:
        self._streak = min(self._streak, self.steps.backwards)


def _losses(sample: SampledBackward) -> list[Node]:
    """Return one node for each cross-entropy. One that is computed by chunks has two: this is the later."""
    nodes = list(filter(is_cross_entropy, sample.nodes))
    earlier = set(map(source_of, nodes))
    return [node for node in nodes if node not in earlier]

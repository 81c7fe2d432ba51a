"""Checks of the logits and the labels that a classification loss is given."""

from torch.autograd.graph import Node

from torchdebug.training.observers.findings.check import Check, SampledBackward
from torchdebug.training.observers.findings.graph import (
    first_operand,
    is_cross_entropy,
    is_over_batch,
    operation,
    source_of,
)

_BACKWARDS = 6
_MOST_LOSSES = 16


class DoubleActivation(Check):
    """Softmax before cross-entropy, or sigmoid before a loss that takes logits.

    Only a direct hand-over counts: probabilities that are logged, mixed or scaled on the way are something
    else.
    """

    kind = "double_activation"

    def before_sampled_backward(self, sampled: SampledBackward) -> None:
        for node in sampled.nodes:
            name = operation(node)
            if name == "BinaryCrossEntropyWithLogits":
                self._look(sampled, node, "Sigmoid", "`BCEWithLogitsLoss`")
            elif name == "LogSoftmax" or (is_cross_entropy(node) and not name.startswith("NllLoss")):
                self._look(sampled, node, "Softmax", "cross-entropy")

    def _look(self, sampled: SampledBackward, loss: Node, activation: str, words: str) -> None:
        source = source_of(loss)
        if self.is_done or source is None or operation(source) != activation:
            return
        if is_over_batch(source) and first_operand(loss) is source:  # That is a finding of its own.
            return
        name = activation.lower()
        subject = sampled.describe(source, self.names)
        self.report(
            f"{subject} hands probabilities to {words}, which applies {name} again, so the loss stays high "
            f"and the gradients are weak. Remove that {name}, and give the loss the raw logits."
        )


class IgnoredLabels(Check):
    """A cross-entropy whose labels are all the ignored one.

    One batch, or one of several tasks, may have no labels. So every cross-entropy of the loss must be empty,
    for several batches in a row or until it has made the loss NaN.
    """

    kind = "ignored_labels"

    def start(self) -> None:
        self._streak = 0

    def before_sampled_backward(self, sampled: SampledBackward) -> None:
        for node in _cross_entropies(sampled)[:_MOST_LOSSES]:
            # A fused loss also gives zeros for a perfect fit, so trust only a streak since the start.
            if operation(node).startswith("NllLoss") or self._streak == self.steps.backwards:
                sampled.watch(node)

    def after_sampled_backward(self, sampled: SampledBackward) -> None:
        losses = set(_cross_entropies(sampled))
        is_empty = bool(losses) and losses <= sampled.blocked
        is_nan = is_empty and any(loss.isnan().any() for loss in sampled.losses)
        is_zero = is_empty and not any(loss.any() for loss in sampled.losses)
        self._streak = self._streak + 1 if is_zero else 0
        self.wants_sampling = self._streak > 0
        if is_nan or self._streak == _BACKWARDS:
            batches = "this batch" if is_nan else f"the last {_BACKWARDS} batches"
            loss = "NaN" if is_nan else "0"
            self.report(
                f"Every label in {batches} is ignored by the cross-entropy (`ignore_index`, -100 by "
                f"default), so the loss is {loss} and teaches nothing. Check how the labels are masked, and "
                "that truncation does not cut off the answer."
            )

    def rewound(self) -> None:
        self._streak = min(self._streak, self.steps.backwards)


def _cross_entropies(sampled: SampledBackward) -> list[Node]:
    """Return one node for each cross-entropy. One that is computed by chunks has two: this is the later."""
    nodes = list(filter(is_cross_entropy, sampled.nodes))
    earlier = set(map(source_of, nodes))
    return [node for node in nodes if node not in earlier]

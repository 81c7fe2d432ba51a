"""Softmax before cross-entropy, or sigmoid before a loss that takes logits.

Only a direct hand-over counts: probabilities that are logged, mixed or scaled on the way are something else.
"""

from torch.autograd.graph import Node

from torchdebug.training.observers.findings.check import Check
from torchdebug.training.observers.findings.sample import (
    SampledBackward,
    is_cross_entropy,
    operation,
    source_of,
)


class DoubleActivation(Check):
    kind = "double_activation"

    def before_sample(self, sample: SampledBackward) -> None:
        for node in sample.nodes:
            name = operation(node)
            if name == "BinaryCrossEntropyWithLogits":
                self._look(sample, node, "Sigmoid", "`BCEWithLogitsLoss`")
            elif name == "LogSoftmax" or (is_cross_entropy(node) and not name.startswith("NllLoss")):
                self._look(sample, node, "Softmax", "cross-entropy")

    def _look(self, sample: SampledBackward, loss: Node, activation: str, words: str) -> None:
        if self.is_done or (source := source_of(loss)) is None or operation(source) != activation:
            return
        name = activation.lower()
        module = sample.module_of(source)
        if module is None:
            subject = f"A `{name}` after the model"
        elif type(module).__name__ == activation:
            subject = self.names.module(module)
        else:
            subject = f"The `{name}` in {self.names.module(module)}"
        self.report(
            f"{subject} hands probabilities to {words}, which applies {name} again, so the loss stays high "
            f"and the gradients are weak. Remove that {name}, and give the loss the raw logits."
        )

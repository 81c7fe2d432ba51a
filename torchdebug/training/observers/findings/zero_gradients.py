"""An operation that turns every gradient into zero, such as a ReLU whose inputs are all negative.

LoRA's zero matrix also gives zero gradients, but only at first and not through such an operation. A hinge
loss that is satisfied does go through a ReLU, but that one is not fed by a layer.
"""

from torch.autograd.graph import Node

from torchdebug.training.observers.findings.check import Check, has_nonzero_gradient
from torchdebug.training.observers.findings.sample import (
    SampledBackward,
    behind,
    operation,
    source_of,
    weights_in,
)

_BACKWARDS = 6
_NEAREST = 8
_LAYERS = frozenset(
    {"Addmm", "Mm", "Linear", "Convolution", "NativeBatchNorm", "CudnnBatchNorm", "NativeLayerNorm"}
)
_DEAD = (
    "gives only zeros",
    "Use `LeakyReLU` instead, or no activation if it is the model's output; or lower the learning rate.",
)
_STUCK = "is stuck at its bound", "Scale the inputs down, or lower the learning rate."
_FLAT = "has no slope", "Compute the loss from the values before it."
_ACTIVATIONS = {
    "Relu": _DEAD,
    "Hardtanh": _STUCK,
    "Clamp": _STUCK,
    "ClampMin": _STUCK,
    "Sigmoid": _STUCK,
    "Tanh": _STUCK,
}
_STEPS = dict.fromkeys(("Round", "Sign", "Floor", "Ceil"), _FLAT)


class ZeroGradients(Check):
    kind = "zero_gradients"

    def start(self) -> None:
        self._streak = 0

    def before_sample(self, sample: SampledBackward) -> None:
        for node in [node for node in sample.nodes if _may_block(node)][:_NEAREST]:
            sample.watch(node)

    def after_sample(self, sample: SampledBackward) -> None:
        blocked = (node for node in sample.nodes if node in sample.blocked and _may_block(node))
        node = next(
            (node for node in blocked if not any(map(has_nonzero_gradient, weights_in(behind([node]))))), None
        )
        self._streak = (
            0 if node is None or not any(loss.any() for loss in sample.losses) else self._streak + 1
        )
        self.wants_sample = self._streak > 0
        if node is not None and self._streak == _BACKWARDS:
            (state, advice), name = (_ACTIVATIONS | _STEPS)[operation(node)], operation(node).lower()
            subject = f"The `{name}` before the loss"
            if (module := sample.module_of(node)) is not None:
                is_layer = next(module.children(), None) is None and next(module.parameters(), None) is None
                label = self.names.module(module)
                subject = f"{label} ({type(module).__name__})" if is_layer else f"A `{name}` in {label}"
            self.report(
                f"{subject} {state}, so the gradients of all the weights before it have been zero for "
                f"{_BACKWARDS} batches. {advice}"
            )

    def rewound(self) -> None:
        self._streak = min(self._streak, 1)


def _may_block(node: Node) -> bool:
    name = operation(node)
    return name in _STEPS or (name in _ACTIVATIONS and operation(source_of(node)) in _LAYERS)

"""An operation that turns every gradient into zero, such as a ReLU whose inputs are all negative.

LoRA's zero matrix also gives zero gradients, but only at first and not through such an operation. A hinge
loss that is satisfied does go through a ReLU, but that one is not fed by a layer.
"""

from torch.autograd.graph import Node

from torchdebug._torch_private.graph import walk
from torchdebug.training.observers.findings.check import Check, SampledBackward, has_nonzero_gradient
from torchdebug.training.observers.findings.graph import operation, source_of, weights_in

_BACKWARDS = 6
_NEAREST = 8
_LAYERS = frozenset(
    {"Addmm", "Mm", "Linear", "Convolution", "NativeBatchNorm", "CudnnBatchNorm", "NativeLayerNorm"}
)
# What is wrong with an operation, and the advice.
_DEAD = (
    "gives only zeros",
    "Use `LeakyReLU` instead, or no activation if it is the model's output; or lower the learning rate.",
)
_STUCK = "is stuck at its bound", "Scale the inputs down, or lower the learning rate."
_FLAT = "has no slope", "Compute the loss from the values before it."
_ACTIVATIONS = {"Relu": _DEAD} | dict.fromkeys(("Hardtanh", "Clamp", "ClampMin", "Sigmoid", "Tanh"), _STUCK)
_STEP_FUNCTIONS = dict.fromkeys(("Round", "Sign", "Floor", "Ceil"), _FLAT)


class ZeroGradients(Check):
    kind = "zero_gradients"

    def start(self) -> None:
        self._streak = 0

    def before_sampled_backward(self, sampled: SampledBackward) -> None:
        for node in [node for node in sampled.nodes if _may_block(node)][:_NEAREST]:
            sampled.watch(node)

    def after_sampled_backward(self, sampled: SampledBackward) -> None:
        blocked = (node for node in sampled.nodes if node in sampled.blocked and _may_block(node))
        node = next(filter(_has_no_gradient_behind, blocked), None)
        is_suspect = node is not None and any(loss.any() for loss in sampled.losses)
        self._streak = self._streak + 1 if is_suspect else 0
        self.wants_sampling = self._streak > 0
        if node is not None and self._streak == _BACKWARDS:
            state, advice = (_ACTIVATIONS | _STEP_FUNCTIONS)[operation(node)]
            name = operation(node).lower()
            subject = f"The `{name}` before the loss"
            if (module := sampled.module_of(node)) is not None:
                is_layer = next(module.children(), None) is None and next(module.parameters(), None) is None
                label = self.names.module(module)
                subject = f"{label} ({type(module).__name__})" if is_layer else f"A `{name}` in {label}"
            self.report(
                f"{subject} {state}, so the gradients of all the weights before it have been zero for "
                f"{_BACKWARDS} batches. {advice}"
            )

    def rewound(self) -> None:
        self._streak = min(self._streak, 1)


def _has_no_gradient_behind(node: Node) -> bool:
    return not any(map(has_nonzero_gradient, weights_in(walk([node]))))


def _may_block(node: Node) -> bool:
    name = operation(node)
    return name in _STEP_FUNCTIONS or (name in _ACTIVATIONS and operation(source_of(node)) in _LAYERS)

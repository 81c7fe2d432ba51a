"""Checks of the softmax that a classification loss needs: that it is there, and what it runs over."""

from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

from torchdebug._torch_private.gradients import shape_of
from torchdebug._torch_private.graph import is_reduced, walk
from torchdebug.training.observers.findings.check import Check, SampledBackward
from torchdebug.training.observers.findings.graph import (
    dimension_of,
    first_operand,
    is_over_batch,
    is_softmax,
    operation,
    source_of,
    weights_in,
)

_BACKWARDS = 3
_NEAREST = 16
# Those with `Log` in their names aside, the operations that may take a logarithm. The last two are opaque.
_LOGARITHMS = frozenset({"Softplus", "Xlogy", "Lgamma", "Digamma", "CppFunction", "CopySlices"})
_ELEMENTWISE = frozenset({"Log", "ToCopy", "Clamp", "ClampMin", "Clone"})


class NotLogProbabilities(Check):
    """`nll_loss` on logits or on probabilities.

    Focal losses and mixtures give it values that are not quite log-probabilities, and some code uses it only
    to pick an entry from each row. So it must reduce, and nothing in the whole graph may take a logarithm.
    """

    kind = "not_log_probabilities"

    def before_sampled_backward(self, sampled: SampledBackward) -> None:
        self.is_done = True
        losses = [node for node in sampled.nodes if operation(node).startswith("NllLoss")]
        if not losses or not is_reduced(losses[0]) or any(map(_may_take_logarithm, sampled.nodes)):
            return
        source = source_of(losses[0])
        if source is None or operation(source) == "AccumulateGrad":
            return
        if operation(source) == "Softmax":
            self.report(
                f"{sampled.describe(source, self.names)} hands probabilities to `nll_loss`, which takes "
                "their logarithms, so the loss is negative and the gradients are weak. Use `log_softmax`."
            )
        else:
            self.report(
                "The input of `nll_loss` has not been through `log_softmax`, so the loss can fall below zero "
                "without anything being learned. Use `cross_entropy`, which takes raw logits."
            )


class SoftmaxOverBatch(Check):
    """A softmax over dimension 0 that goes straight into a loss that has its classes in dimension 1.

    Attention may run over dimension 0, but more is computed from it. Contrastive losses have a square, or
    transpose it, and ranking losses have a single column.
    """

    kind = "softmax_over_batch"

    def before_sampled_backward(self, sampled: SampledBackward) -> None:
        self.is_done = self.steps.backwards >= _BACKWARDS
        for loss in sampled.nodes:
            if operation(loss).startswith("NllLoss") or operation(loss) == "BinaryCrossEntropy":
                self._look(sampled, loss)
            if self.finding is not None:
                return

    def _look(self, sampled: SampledBackward, loss: Node) -> None:
        advice = "Use `dim=-1`."
        node = _past_elementwise(loss)
        if node is not None and operation(node) == "LogSoftmax" and not is_over_batch(node):
            advice = "Remove it: cross-entropy takes the raw logits."
            node = _past_elementwise(node)
        if node is None or not is_over_batch(node):
            return
        shape = list(shape_of(node) or ())
        if len(shape) > 2:
            advice = advice.replace("`dim=-1`", "the dimension of the classes")
        self.report(
            f"{sampled.describe(node, self.names)} runs over dimension 0 of {shape}, so it compares the "
            f"samples of a batch with each other, and not the classes. {advice}"
        )


class SingleClass(Check):
    """A softmax over one value, which is always 1, as in a cross-entropy of a model with one output.

    Attention over a single key is harmless, and so is a last batch of one in a contrastive loss. So every
    path from the loss to a weight must lead through it, in each of the first backwards.
    """

    kind = "single_class"

    def before_sampled_backward(self, sampled: SampledBackward) -> None:
        softmaxes = [node for node in sampled.nodes[:_NEAREST] if is_softmax(node) and _is_over_one(node)]
        other_weights = list(weights_in(walk(sampled.nodes[:1], seen=set(softmaxes))))
        self.is_done = not softmaxes or bool(other_weights)
        if self.is_done or self.steps.backwards + 1 < _BACKWARDS:
            return
        self.report(
            f"The loss takes a softmax of {list(shape_of(softmaxes[0]) or ())} over a single class, which is "
            "always 1, so every gradient is zero. For two classes, give `BCEWithLogitsLoss` the one raw "
            "output, or give cross-entropy two outputs."
        )


def _may_take_logarithm(node: Node) -> bool:
    name = operation(node)
    return "Log" in name or name in _LOGARITHMS or isinstance(node, FunctionCtx)


def _is_over_one(softmax: Node) -> bool:
    shape = shape_of(softmax)
    dimension = dimension_of(softmax)
    return shape is not None and dimension is not None and shape[dimension] == 1


def _past_elementwise(node: Node) -> Node | None:
    """Return the node that computed the input of `node`, past any that keep its rows and columns."""
    source = first_operand(node)
    while source is not None and _keeps_columns(source):
        source = first_operand(source)
    return source


def _keeps_columns(node: Node) -> bool:
    name = operation(node)
    if name == "Add":  # An epsilon before a logarithm.
        return all(operand is None for operand, _ in node.next_functions[1:])
    if name in ("View", "UnsafeView"):
        operand, output = node.next_functions[0]
        before = None if operand is None else shape_of(operand, output)
        after = shape_of(node)
        return before is not None and after is not None and before[-1:] == after[-1:]
    return name in _ELEMENTWISE

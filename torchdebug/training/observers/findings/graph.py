"""Reads an autograd graph: its nodes, their operations, and the weights that it reaches."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from torchdebug._torch_private.gradients import shape_of
from torchdebug._torch_private.graph import saved_dimension

_REARRANGING = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Transpose", "Permute", "T", "Slice"}
    | {"Select", "Index", "Clone", "Alias", "ToCopy"}
)


def weights_in(nodes: Iterable[Any]) -> Iterator[Tensor]:
    return (node.variable for node in nodes if type(node).__name__ == "AccumulateGrad")


def operation(node: Node | None) -> str:
    """Return `Softmax` for a `SoftmaxBackward0`."""
    return type(node).__name__.partition("Backward")[0]


def source_of(node: Node) -> Node | None:
    """Return the node that computed the first operand of `node`, past any that only rearrange it."""
    return past_rearranging(first_operand(node))


def first_operand(node: Node) -> Node | None:
    return node.next_functions[0][0] if node.next_functions else None


def past_rearranging(node: Node | None) -> Node | None:
    """Return `node`, or if it only rearranges values, the node that computed them."""
    while node is not None and operation(node) in _REARRANGING:
        node = first_operand(node)
    return node


def is_softmax(node: Node) -> bool:
    return operation(node) in ("Softmax", "LogSoftmax")


def dimension_of(softmax: Node) -> int | None:
    """Return the dimension that it runs over, counted from 0, or None if that is not known."""
    shape = shape_of(softmax)
    dimension = saved_dimension(softmax)
    return dimension % len(shape) if shape and dimension is not None else None


def is_over_batch(node: Node) -> bool:
    """Return whether it is a softmax over dimension 0 of several rows and columns that are not a square."""
    shape = shape_of(node) if is_softmax(node) else None
    if shape is None or len(shape) < 2 or dimension_of(node) != 0:
        return False
    return min(shape[:2]) > 1 and shape != (shape[0], shape[0])


def is_cross_entropy(node: Node) -> bool:
    """Return whether it is torch's cross-entropy or a fused one, which is a custom function."""
    name = operation(node)
    return name.startswith("NllLoss") or ("CrossEntropy" in name and "Binary" not in name)

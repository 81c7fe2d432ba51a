"""Reads an autograd graph: its nodes, their operations, and the weights that it reaches."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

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
    source = node.next_functions[0][0] if node.next_functions else None
    while source is not None and operation(source) in _REARRANGING:
        source = source.next_functions[0][0]
    return source


def is_cross_entropy(node: Node) -> bool:
    """Return whether it is torch's cross-entropy or a fused one, which is a custom function."""
    name = operation(node)
    return name.startswith("NllLoss") or ("CrossEntropy" in name and "Binary" not in name)

"""What the checks get to see of a sampled forward and backward."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.graph import roots_of
from torchdebug._torch_private.sequence import number_of
from torchdebug._torch_private.training import Backward
from torchdebug.training.observers.readback import is_readable

_REARRANGING = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Transpose", "Permute", "T", "Slice"}
    | {"Select", "Index", "Clone", "Alias", "ToCopy"}
)


@dataclass
class Span:
    """A call of a module, and the numbers of the autograd nodes that it made."""

    module: "weakref.ref[nn.Module]"
    start: int
    stop: int


class SampledBackward:
    """The graph of one backward. It must not be kept, as it holds the graph."""

    def __init__(self, backward: Backward, spans: list[Span]) -> None:
        self.losses = backward.losses
        self.spans = spans
        self.hooks = ExitStack()
        self.nodes = list(behind(roots_of(backward.roots)))
        """Those nearest to the loss come first, here and in `weights`."""
        self.weights = weights_in(self.nodes)
        self.blocked: set[Node] = set()
        """The watched nodes that were given a gradient, and passed on only zeros."""

    def watch(self, node: Node) -> None:
        def compare(results: Any, given: Any) -> None:
            with suppress(RuntimeError), unobserved():  # An error here would fail the user's backward.
                if (
                    is_readable(results[0])
                    and is_readable(given[0])
                    and not results[0].any()
                    and given[0].any()
                ):
                    self.blocked.add(node)

        self.hooks.enter_context(node.register_hook(compare))

    def module_of(self, node: Node) -> nn.Module | None:
        """Return the innermost module whose call made `node`."""
        number = number_of(node)
        around = (
            span for span in reversed(self.spans) if number is not None and span.start <= number < span.stop
        )
        return next((span.module() for span in around), None)


def behind(roots: Iterable[Node | None]) -> Iterator[Node]:
    """Yield the nodes of a graph, breadth first."""
    nodes = [root for root in dict.fromkeys(roots) if root is not None]
    seen = set(nodes)
    for node in nodes:
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)


def weights_in(nodes: Iterable[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if is_weight_node(node)]


def is_weight_node(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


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
    """It is also true for a fused one, which is a custom function."""
    name = operation(node)
    return name.startswith("NllLoss") or ("CrossEntropy" in name and "Binary" not in name)

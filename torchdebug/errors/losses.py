"""Tells whether an operation belongs to the loss, which is no module of the model."""

import re
from collections.abc import Sequence

from torch.autograd.graph import Node

from torchdebug._introspect.frames import Frame

THE_LOSS = "the loss"

_LOSS = re.compile(r"loss|cross_?entropy|log_?softmax|kl_?div", re.IGNORECASE)
_LAYERS = ("Mm", "Addmm", "Bmm", "Linear", "Convolution")


def is_loss_node(node: Node | None) -> bool:
    return node is not None and bool(_LOSS.search(type(node).__name__))


def is_in_loss_function(frames: Sequence[Frame]) -> bool:
    return any(frame.runs("torch.nn.functional") and _LOSS.search(frame.code.co_name) for frame in frames)


def comes_before_any_layer(node: Node, nodes: Sequence[Node]) -> bool:
    """Return whether backward, which runs `nodes` in order, reaches `node` before any layer's node."""
    for each in nodes:
        if hasattr(each, "variable"):  # It only accumulates a leaf's gradient.
            continue
        has_weight = any(hasattr(following, "variable") for following, _ in each.next_functions)
        if has_weight or type(each).__name__.startswith(_LAYERS):
            return False
        if each is node:
            return True
    return False

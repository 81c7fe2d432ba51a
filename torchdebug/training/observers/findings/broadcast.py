"""A loss that broadcasts `[N, 1]` against `[N]`, and so compares every prediction with every target.

A pairwise loss makes such a square on purpose. It has predictions on both sides, or does more with the square
than average it, or adds the dimension in the same expression.

The graph gives the shape of only the operand that has a gradient. So on a suspicion the next forward is
watched, which also gives the line.
"""

import ast
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from torchdebug._introspect.source import place_of
from torchdebug._torch_private import patches
from torchdebug._torch_private.gradients import shape_of
from torchdebug.training.observers.findings.check import Check, SampledBackward
from torchdebug.training.observers.findings.graph import operation
from torchdebug.training.observers.findings.names import line_of, users_place
from torchdebug.training.observers.isolation import survives

_AVERAGING = frozenset(
    {"Mean", "Sum", "Pow", "Abs", "Sqrt", "Neg", "Add", "Sub", "Mul", "Div", "ToCopy", "Expand"}
    | {"MseLoss", "SmoothL1Loss", "HuberLoss"}
)
_ON_PURPOSE = re.compile(r"\bNone\b|newaxis|unsqueeze|\.(view|reshape|expand|t)\(|\.m?T\b")


class Broadcast(Check):
    kind = "broadcast"

    def start(self) -> None:
        self._patches = ExitStack()
        self._message: str | None = None

    def after_sampled_backward(self, sampled: SampledBackward) -> None:
        self.close()
        was_watched = self.wants_sampling
        self.wants_sampling = _averages_a_square(sampled)
        if not self.wants_sampling:
            return
        if self._message:
            self.report(self._message)
        elif was_watched:
            self.is_done = True
        else:
            for operator in patches.BROADCASTING:
                self._patches.enter_context(operator.wrapped(self._watch))

    def close(self) -> None:
        self._patches.close()

    def _watch(self, original: Callable[..., Any], *operands: Any) -> Any:
        if not torch.compiler.is_compiling() and self._message is None and len(operands) == 2:
            survives(self.state.log, f"The check {self.kind}", self._look, *operands)
        return original(*operands)

    def _look(self, one: object, other: object) -> None:
        """Word the finding if these are a prediction and a target, of shapes `[N, 1]` and `[N]`."""
        if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
            return
        size = one.numel()
        if size < 2 or one.requires_grad == other.requires_grad:
            return
        if {tuple(one.shape), tuple(other.shape)} != {(size,), (size, 1)}:
            return
        if (place := users_place()) is None:
            return
        node = place_of(place).node
        if isinstance(node, ast.BinOp) and _ON_PURPOSE.search(ast.unparse(node)):
            return
        subject = f"`{ast.unparse(node)}`" if isinstance(node, ast.BinOp | ast.Call) else "The loss"
        self._message = (
            f"{subject} ({line_of(place)}) broadcasts {list(one.shape)} against {list(other.shape)} to "
            f"{[size, size]}, so each prediction meets every sample's target and only the mean can be "
            f"learned. Give both the same shape, with `.squeeze(1)` on the {[size, 1]} one."
        )


def _averages_a_square(sampled: SampledBackward) -> bool:
    """Return whether the loss is a plain average of an `[N, N]` result that was made from N values."""
    pending = sampled.nodes[:1]
    seen = set()
    while pending:
        node = pending.pop()
        if node in seen or operation(node) not in _AVERAGING:
            continue
        seen.add(node)
        shape = shape_of(node) or ()
        operands = [(each, at) for each, at in node.next_functions if each is not None]
        is_square = len(shape) == 2 and shape[0] == shape[1] > 1
        if is_square and len(operands) == 1 and shape_of(*operands[0]) in (shape[:1], (shape[0], 1)):
            return True
        pending += [operand for operand, _ in operands]
    return False

"""A model that is trained to predict the next token, and whose attention can see that token.

Masks come in too many forms to read, so the gradients are read instead. Under a causal mask the first
position attends only to itself, whatever its scores are, and so they and its query get no gradient.

An encoder, and attention to an encoder, need no mask. So no attention of this length may be causal, and the
keys of one must come from the tokens that are being predicted. A prefix language model lets its first
position see others, but gives it no label. Padding on the left is masked from itself too, and then may attend
to everything, so every row that is judged must agree.
"""

from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from torchdebug._torch_private.gradients import shape_of
from torchdebug._torch_private.graph import is_causal, number_of, walk
from torchdebug.training.observers.findings.check import SampledBackward
from torchdebug.training.observers.findings.graph import dimension_of, operation
from torchdebug.training.observers.findings.tokens import Alignment, TokenCheck

_POSITIONS = 4
# What the first position must get, as a share of the gradient of the next few. In a trained encoder that can
# be a hundredth. A fused kernel with dropout rounds its output, which in 16 bits could give as much.
_LEAST_SHARE = 0.002
_LEAST_SHARE_IF_ROUNDED = 0.3
# Under a mask it gets nothing at all, or a rounding error.
_LEAST_SHARE_IN_A_ROW = 1e-5
_LEAST_ROWS = 3
_LONGEST_CHAIN = 16


class NoCausalMask(TokenCheck):
    kind = "no_causal_mask"

    def start(self) -> None:
        super().start()
        self._sees_others: dict[int | None, bool] = {}
        """For each attention, by its node's number: whether its first position attends to others."""
        self._rows = 0
        """How many rows have been judged."""

    def before_sampled_backward(self, sampled: SampledBackward) -> None:
        self._sees_others = {}
        alignment = self.alignment
        if alignment is None or alignment.shift != 1:
            return
        length = alignment.tokens.shape[1]
        attentions = [node for node in sampled.nodes if _is_attention(node, length)]
        self.is_done = not attentions or any(_is_fused(node) and is_causal(node) for node in attentions)
        # A row that starts with padding has nothing to attend to, which kernels treat in different ways.
        rows = alignment.is_counted[:, 0] & (alignment.labels[:, 0] != alignment.tokens[:, 0])
        if not self.is_done and rows.any():
            self._rows += int(rows.sum())
            for node in attentions:
                sampled.on_gradient(node, partial(self._measure, number_of(node), _is_fused(node), rows))

    def _measure(self, number: int | None, is_fused: bool, rows: Tensor, gradient: Tensor) -> None:
        """`gradient` is that of the scores or of the queries. Either has the positions in dimension -2."""
        precise = torch.promote_types(gradient.dtype, torch.float32)
        norms = torch.linalg.vector_norm(gradient[..., :_POSITIONS, :], dim=-1, dtype=precise).cpu()
        by_row = norms.reshape(len(rows), -1, _POSITIONS)[rows].sum(1)
        is_masked = by_row[:, 0] < _LEAST_SHARE_IN_A_ROW * by_row[:, 1:].mean(1)
        by_position = by_row.sum(0)
        others = by_position[1:].mean()
        least = _LEAST_SHARE_IF_ROUNDED if is_fused and gradient.itemsize == 2 else _LEAST_SHARE
        if others > 0 and by_position.isfinite().all():
            self._sees_others[number] = bool(by_position[0] > least * others and not is_masked.any())

    def after_sampled_backward(self, sampled: SampledBackward) -> None:
        if self.alignment is None or not self._sees_others:
            return
        if not all(self._sees_others.values()):
            self.is_done = True
            return
        if self._rows < _LEAST_ROWS:
            return
        self.is_done = True
        unmasked = [node for node in reversed(sampled.nodes) if number_of(node) in self._sees_others]
        node = next((each for each in unmasked if _attends_to_tokens(each, self.alignment)), None)
        if node is None:
            return
        module = sampled.module_of(node)
        subject = "the attention" if module is None else self.names.module(module)
        length = self.alignment.tokens.shape[1]
        self.report(
            f"The labels are the next tokens, but {subject} lets each position see the later ones. The model "
            "will copy its answers, and fail when it generates. Give its attention a causal mask, such as "
            f"`nn.Transformer.generate_square_subsequent_mask({length})`."
        )


def _is_fused(node: Node) -> bool:
    return operation(node).startswith("ScaledDotProduct")


def _is_attention(node: Node, length: int) -> bool:
    """Return whether it is a fused attention or the softmax of one, with this many queries and keys."""
    if _is_fused(node):
        keys, output = node.next_functions[1]
        shapes = [shape_of(node), None if keys is None else shape_of(keys, output)]
        return all(shape is not None and shape[-2] == length for shape in shapes)
    if operation(node) not in ("Softmax", "SafeSoftmax"):
        return False
    shape = shape_of(node) or ()
    return shape[-2:] == (length, length) and dimension_of(node) == len(shape) - 1


def _attends_to_tokens(attention: Node, alignment: Alignment) -> bool:
    """Return whether both the queries and the keys were computed from the aligned tokens."""
    operands = _queries_and_keys(attention)
    return bool(operands) and all(alignment.embedding in map(number_of, walk([each])) for each in operands)


def _queries_and_keys(attention: Node) -> list[Node | None]:
    if _is_fused(attention):
        return [operand for operand, _ in attention.next_functions[:2]]
    node = attention
    for _ in range(_LONGEST_CHAIN):  # Back past the scale, the mask and any bias, to the product.
        operands = [operand for operand, _ in node.next_functions]
        if operation(node) in ("Bmm", "Baddbmm"):
            return operands[-2:]
        source = next(filter(None, operands), None)
        if source is None:
            break
        node = source
    return []

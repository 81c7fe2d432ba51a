"""An operation on tensors whose shapes do not go together."""

import ast
import math
import re
from collections.abc import Iterator
from itertools import combinations
from typing import TypeAlias

from torch import nn

from torchdebug._introspect.module_paths import modules_in
from torchdebug._introspect.peek import attribute, is_a
from torchdebug._introspect.source import quoted
from torchdebug.errors.failure import Failure, shape_of
from torchdebug.errors.variables import operands_of

Operand: TypeAlias = tuple[str, list[int]]
"""The code of an operand, in backticks, and its shape."""

_BROADCAST = re.compile(
    r"size of (?:the )?tensor (?:a )?\((\d+)\) must match the .*?\((\d+)\) at non-singleton dimension (\d+)"
)
_VIEW = re.compile(r"shape '(\[[-\d, ]*\])' is invalid for input of size (\d+)")
_JOIN = re.compile(r"Sizes of tensors must match|same number of dimensions|stack expects each tensor")
_PRODUCT = re.compile(r"cannot be multiplied|batch2 tensor|size mismatch")


def diagnose(failure: Failure) -> Iterator[str]:
    operands = [(name, shape_of(tensor)) for name, tensor in failure.operands(by_shape=True)]
    if view := _VIEW.search(failure.message):
        yield from _view(failure, operands, ast.literal_eval(view[1]), int(view[2]))
    elif _JOIN.search(failure.message):
        yield from _join(failure, operands)
    elif _PRODUCT.search(failure.message):
        yield from _product(failure, operands)
    elif sizes := _BROADCAST.search(failure.message):
        if failure.operation_name == "scaled_dot_product_attention":
            yield from _attention_mask(operands)
        else:
            found = list(_broadcast(failure, operands, {int(sizes[1]), int(sizes[2])}))
            yield from found or _sides(failure, *sizes.groups())


def _view(failure: Failure, operands: list[Operand], wanted: list[int], count: int) -> Iterator[str]:
    is_known = operands and math.prod(operands[0][1]) == count
    subject = f"{operands[0][0]} {operands[0][1]}" if is_known else "The tensor"
    size = abs(math.prod(wanted))
    needs = f"a multiple of {size}" if -1 in wanted else size
    yield f"{subject} has {count} elements, but the shape {wanted} needs {needs}."
    shape = operands[0][1] if is_known else []
    if len(shape) < 2 or len(wanted) < 2:
        return
    per_sample = math.prod(shape[1:])
    if wanted[0] not in (-1, shape[0]) and (wanted[1:] == [-1] or math.prod(wanted[1:]) == per_sample):
        yield f"If {wanted[0]} is the batch size, this batch has {shape[0]}: use the tensor's own `.size(0)`."
    elif len(shape) == 3 and wanted[:-1] == [-1]:
        yield (
            f"For a row per sample, of {per_sample} values, use `.flatten(1)`. "
            f"For a row per step of a sequence, of {shape[2]}, use `.flatten(0, 1)`."
        )
    elif len(wanted) == 2 and len(shape) > 2 and wanted[0] in (-1, shape[0]):
        parts = modules_in(failure.calls[-1].module) if failure.calls else ()
        takers = [
            f"`{path}`"
            for path, part in parts
            if is_a(part, nn.Linear) and attribute(part, "in_features") == wanted[1]
        ]
        advice = f", and give {takers[0]} in_features={per_sample}" if takers else ""
        yield f"Each sample has {per_sample} values, not {wanted[1]}. Use `.flatten(1)`{advice}."


def _join(failure: Failure, operands: list[Operand]) -> Iterator[str]:
    along = re.search(r"except in dimension (\d+)", failure.message)
    for (first, a), (second, b) in combinations(operands, 2):
        pair = f"{first} is {a} but {second} is {b}"
        if along is None and (len(a) != len(b) or ("stack" in failure.message and a != b)):
            same = "shape" if "stack" in failure.message else "number of dimensions"
            yield f"{pair}; they need the same {same}."
            return
        sizes = enumerate(zip(a, b, strict=False))
        differing = [at for at, (x, y) in sizes if x != y and along and at != int(along[1])]
        if along and differing:
            yield f"{pair}: they differ in dimension {differing[0]}, and may only in dimension {along[1]}."
            yield from _rounded_size(failure, a, b)
            return


def _rounded_size(failure: Failure, a: list[int], b: list[int]) -> Iterator[str]:
    """Advice for a skip connection whose two feature maps differ by one pixel."""
    parts = modules_in(failure.calls[0].module) if failure.calls else ()
    is_convolutional = any(is_a(part, nn.Conv1d, nn.Conv2d, nn.Conv3d) for _, part in parts)
    gaps = [abs(x - y) for x, y in zip(a[2:], b[2:], strict=False)]
    if is_convolutional and len(a) == len(b) and a[0] == b[0] and max(gaps, default=0) == 1:
        yield (
            "If this is a skip connection, pooling or a stride may have rounded an odd size. Then use "
            "`F.interpolate(x, size=skip.shape[2:])`, or pad the input to a multiple of the total stride."
        )


def _product(failure: Failure, operands: list[Operand]) -> Iterator[str]:
    name = failure.operation_name
    if name in ("addmm", "baddbmm"):  # Leave out the bias, which comes first here and last in `linear`.
        operands = operands[1:]
    elif name == "linear":
        operands = operands[:2]
    is_operator = isinstance(getattr(failure.operation, "op", None), ast.MatMult)
    is_product = is_operator or name in ("matmul", "mm", "bmm", "mv", "addmm", "baddbmm", "linear")
    if not is_product or len(operands) != 2 or not all(shape for _, shape in operands):
        return
    (first, a), (second, b) = operands
    is_last = name == "linear" or len(b) == 1
    inner = b[-1] if is_last else b[-2]
    if a[-1] != inner:
        fits_transposed = not is_last and a[-1] == b[-1]
        hint = f" Transposing the last two dimensions of {second} would fit." if fits_transposed else ""
        yield (
            f"The last dimension of {first} {a} is {a[-1]}, but the {'last' if is_last else 'last but one'} "
            f"of {second} {b} is {inner}; a matrix product needs them equal.{hint}"
        )


def _broadcast(failure: Failure, operands: list[Operand], sizes: set[int]) -> Iterator[str]:
    for (first, a), (second, b) in combinations(operands, 2):
        for back, pair in enumerate(zip(reversed(a), reversed(b), strict=False), 1):
            if set(pair) == sizes:
                yield (
                    f"{first} {a} and {second} {b} do not broadcast: shapes are lined up from the right, "
                    f"and dimension -{back} is {pair[0]} in one and {pair[1]} in the other."
                )
                if a[1:2] == b[1:2]:
                    yield from _rounded_size(failure, a, b)
                return


def _sides(failure: Failure, first: str, second: str, dimension: str) -> Iterator[str]:
    """Name the sizes of an operator's two sides from the message, for when their tensors are gone."""
    node = failure.operation
    is_operator = isinstance(node, ast.BinOp | ast.AugAssign) and not isinstance(node.op, ast.MatMult)
    if is_operator and failure.frame is failure.frames[-1]:
        left, right = map(quoted, operands_of(node))
        yield f"In dimension {dimension}, {left} has size {first} but {right} has size {second}."


def _attention_mask(operands: list[Operand]) -> Iterator[str]:
    if len(operands) == 4 and all(len(shape) > 1 for _, shape in operands):
        (_, query), (_, key), _, (name, mask) = operands
        scores = [*query[:-1], key[-2]]
        pairs = zip(reversed(mask), reversed(scores), strict=False)
        if any(size not in (1, wanted) for size, wanted in pairs):
            yield f"The mask {name} is {mask}, which does not broadcast to the attention scores, {scores}."

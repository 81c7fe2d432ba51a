"""An index or a label past the end."""

import ast
import re
from collections.abc import Iterator

import torch

from torchdebug._introspect.peek import attribute, is_a, peek
from torchdebug._util.describe import describe_tensor
from torchdebug.errors.failure import Failure, shape_of

_TARGET = re.compile(r"Target (-?\d+) is out of bounds")
_INDEX = re.compile(r"index (-?\d+) is out of bounds for dimension \d+ with size (\d+)")


def diagnose(failure: Failure) -> Iterator[str]:
    if "index out of range in self" in failure.message:
        yield from _embedding(failure)
    elif target := _TARGET.search(failure.message):
        yield from _label(failure, int(target[1]))
    elif index := _INDEX.search(failure.message):
        yield from _index(failure, int(index[1]), int(index[2]))
    elif "Class values must be" in failure.message:
        yield from _one_hot(failure)


def _embedding(failure: Failure) -> Iterator[str]:
    _, tensors = failure.functional("embedding")
    if not {"input", "weight"} <= tensors.keys() or (ends := _range(failure, tensors["input"])) is None:
        return
    rows = shape_of(tensors["weight"])[0]
    is_layer = failure.calls and attribute(failure.calls[-1].module, "weight") is tensors["weight"]
    name = failure.name_of(failure.calls[-1]) if is_layer else "The embedding table"
    if ends[0] < 0 or ends[1] >= rows:
        yield (
            f"{name} has {rows} rows, for indices 0 to {rows - 1}, "
            f"but got index {ends[1] if ends[1] >= rows else ends[0]}."
        )


def _label(failure: Failure, label: int) -> Iterator[str]:
    _, tensors = failure.functional("cross_entropy", "nll_loss")
    if not {"input", "target"} <= tensors.keys():
        return
    shape = shape_of(tensors["input"])
    classes = shape[min(1, len(shape) - 1)]
    ends = _range(failure, tensors["target"])
    hint = ""
    if classes == 1 and label == 1:
        hint = " For two classes give two scores, or use BCEWithLogitsLoss on the one."
    elif ends == (1, classes):
        hint = f" The labels run from 1 to {classes}: if they count from 1, subtract 1."
    elif label < 0:
        hint = f" If it marks padding, pass ignore_index={label}."
    yield (
        f"The scores {shape} have {classes} class{'es' * (classes != 1)}, for labels 0 to {classes - 1}, "
        f"but a label is {label}.{hint}"
    )


def _index(failure: Failure, index: int, size: int) -> Iterator[str]:
    operands = failure.operands()
    if not operands or size not in (shape := shape_of(operands[0][1])):
        return
    culprits = [name for name, tensor in operands[1:] if _holds(failure, tensor, index)]
    if culprits:
        yield (
            f"{culprits[0]} holds the index {index}, "
            f"but {operands[0][0]} {shape} has only {size} entries in that dimension."
        )


def _one_hot(failure: Failure) -> Iterator[str]:
    call = failure.operation
    operands = failure.operands()
    if failure.operation_name == "one_hot" and isinstance(call, ast.Call) and operands:
        sizes = [
            peek(node, failure.scope) for node in (*call.args[1:], *(each.value for each in call.keywords))
        ]
        if (ends := _range(failure, operands[0][1])) and sizes and is_a(sizes[0], int):
            yield (
                f"{operands[0][0]} runs from {ends[0]} to {ends[1]}, "
                f"but {sizes[0]} classes allow only 0 to {sizes[0] - 1}."
            )


def _holds(failure: Failure, tensor: torch.Tensor, index: int) -> bool:
    ends = _range(failure, tensor)
    return ends is not None and ends[0] <= index <= ends[1]


def _range(failure: Failure, tensor: torch.Tensor) -> tuple[int, int] | None:
    values = failure.values(tensor) if "int" in describe_tensor(tensor).dtype else None
    if values is None or values.low is None or values.high is None:
        return None
    return int(values.low), int(values.high)

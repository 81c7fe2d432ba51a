"""Diagnoses for labels, targets and indices that do not suit the loss or the lookup they are given to."""

import ast
import math
import re
from collections.abc import Iterator

import torch
from torch import nn

from torchdebug._introspect.module_paths import class_name, forward_definition, modules_in
from torchdebug._introspect.peek import attribute, peek
from torchdebug._introspect.source import called_name, quoted
from torchdebug._torch_private.graph import shape_before_view, walk
from torchdebug._util.describe import describe_tensor
from torchdebug.errors.diagnoses.conversions import discarded_conversion
from torchdebug.errors.failure import Failure, shape_of, squeezed
from torchdebug.errors.graph import age_of, last_layer_before, node_of

_CLASS_LOSSES = ("cross_entropy", "nll_loss")
_ELEMENTWISE_LOSSES = (
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
)
_FOR_RAW_SCORES = " For raw scores use binary_cross_entropy_with_logits (BCEWithLogitsLoss)."
_TARGET = re.compile(r"Target (-?\d+) is out of bounds")
_INDEX = re.compile(r"index (-?\d+) is out of bounds for dimension \d+ with size (\d+)")


def wrong_arguments(failure: Failure) -> Iterator[str]:
    """Explain a loss or an embedding that was given the wrong shape or dtype."""
    function, tensors = failure.functional("embedding", *_CLASS_LOSSES, *_ELEMENTWISE_LOSSES)
    if function == "embedding" and "input" in tensors:
        if (dtype := describe_tensor(tensors["input"]).dtype) not in ("int64", "int32"):
            name = failure.name_of(failure.layer) if failure.layer else "An embedding"
            yield f"{name} looks rows up by int64 indices, but got {dtype}. Convert them with `.long()`."
    elif {"input", "target"} <= tensors.keys():
        check = _class_loss if function in _CLASS_LOSSES else _elementwise_loss
        yield from check(failure, function, tensors["input"], tensors["target"])


def _class_loss(failure: Failure, function: str, scores: torch.Tensor, target: torch.Tensor) -> Iterator[str]:
    shape = shape_of(scores)
    given = shape_of(target)
    dtype = describe_tensor(target).dtype
    wanted = [*shape[:1], *shape[2:]] if len(shape) > 1 else []
    kind = describe_tensor(scores).dtype
    if "float" not in kind:
        yield f"{function} takes a floating-point score for each class, but got {kind}. Pass the logits."
    elif given == wanted and dtype not in ("int64", "uint8"):
        advice = _cast(failure, target, "long")
        yield f"{function} takes class labels as int64, but the target is {dtype}. {advice}"
    elif given == shape and "float" not in dtype:
        advice = "Pass labels with `.argmax(1)`, or convert it with `.float()`."
        yield (
            f"The target {given} has the shape of the scores, so it is read as probabilities, but it is "
            f"{dtype}. {advice if len(shape) > 1 else 'The scores need a dimension for the classes.'}"
        )
    elif len(shape) == 2 and len(given) == 1 and given != wanted:
        yield (
            f"{function} needs one row of scores for each label, but got {shape[0]} rows and {given[0]} "
            "labels. Check that the model keeps the batch as its first dimension, "
            "and that both are of one batch."
        )
    elif given != wanted and given != shape:
        hint = ""
        if given == shape[:-1]:
            hint = " The classes seem to be last: use `scores.flatten(0, -2)` and `target.flatten()`."
        elif squeezed(given) == wanted:
            hint = " Squeeze the target."
        elif [math.prod(given)] == wanted:
            hint = " Flatten the target as the scores were."
        yield (
            f"{function} reads the scores {shape} as [batch, classes, ...], "
            f"so the target must be {wanted}, but it is {given}.{hint}"
        )


def _elementwise_loss(
    failure: Failure, function: str, output: torch.Tensor, target: torch.Tensor
) -> Iterator[str]:
    shape = shape_of(output)
    given = shape_of(target)
    dtype = describe_tensor(target).dtype
    if shape != given and "size" in failure.message:
        is_squeezable = squeezed(shape) == squeezed(given)
        hint = " Squeeze the dimension of size 1, or add it to the other." if is_squeezable else ""
        yield (
            f"{function} compares element by element, "
            f"but the prediction is {shape} and the target is {given}.{hint}"
        )
    elif "float" not in dtype and "type" in failure.message:
        yield f"{function} takes a floating-point target, but got {dtype}. {_cast(failure, target, 'float')}"
    elif "between 0 and 1" in failure.message:
        is_target = "target" in failure.message
        if values := failure.values(target if is_target else output):
            advice = "" if is_target else _FOR_RAW_SCORES
            side = "target" if is_target else "prediction"
            yield f"{function} takes probabilities, but the {side} holds {values}.{advice}"


def _cast(failure: Failure, target: torch.Tensor, method: str) -> str:
    return discarded_conversion(failure, target, "dtype") or f"Convert it with `.{method}()`."


def changed_batch(failure: Failure) -> Iterator[str]:
    """Explain a loss with more or fewer predictions than targets, if a `view(-1, n)` is to blame."""
    _, tensors = failure.functional()
    if not {"input", "target"} <= tensors.keys() or "size" not in failure.message:
        return
    shape = shape_of(tensors["input"])
    target = shape_of(tensors["target"])
    if not shape or not target or shape[0] in (target[0], math.prod(target)):
        return
    if target[1:] not in ([], shape[1:]):  # With a label for each step, the view is meant.
        return
    rows = shape[0]
    samples = target[0]
    node = node_of(tensors["input"])
    nearby = last_layer_before(tensors["input"], failure.variables)
    models = [nearby.model] if nearby else failure.variables.names.models.values()
    views = list(dict.fromkeys(view for model in models for view in _views_with_free_batch(model)))
    if len(views) != 1:
        return
    shapes = map(shape_before_view, sorted(walk([node]), key=age_of, reverse=True))
    if before := next((each for each in shapes if each and each[0] == samples), None):
        size = math.prod(before[1:])
        hint = ""
        if len(before) == 3:
            hint = " If that is a sequence, you may want only its last step, `[:, -1]`."
        yield (
            f"{views[0]} turned {samples} samples into {rows} rows. It was given {before}, which has "
            f"{size} values per sample: use `.flatten(1)`, and give the next layer in_features={size}.{hint}"
        )
    elif node is None or rows % samples == 0:  # A view of the model's input is not in the graph.
        yield (
            f"There are {rows} rows of predictions for {samples} targets. Check {views[0]}: "
            "a -1 in first place changes the batch size if the other size is not that of one sample."
        )


def _views_with_free_batch(model: nn.Module) -> Iterator[str]:
    """Yield each `view(-1, n)` in the model's own `forward` methods, with its place."""
    for module in {type(part): part for _, part in modules_in(model)}.values():
        if definition := forward_definition(module):
            for node in ast.walk(definition):
                if isinstance(node, ast.Call) and called_name(node) in ("view", "reshape"):
                    sizes = [size for each in node.args for size in getattr(each, "elts", [each])]
                    if len(sizes) > 1 and ast.unparse(sizes[-2]) == "-1":
                        yield f"{quoted(node)} in {class_name(module)}.forward (line {node.lineno})"


def out_of_range(failure: Failure) -> Iterator[str]:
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
    if not {"input", "weight"} <= tensors.keys():
        return
    ends = _range(failure, tensors["input"])
    rows = shape_of(tensors["weight"])[0]
    is_layer = failure.calls and attribute(failure.calls[-1].module, "weight") is tensors["weight"]
    name = failure.name_of(failure.calls[-1]) if is_layer else "The embedding table"
    if ends and (ends[0] < 0 or ends[1] >= rows):
        index = ends[1] if ends[1] >= rows else ends[0]
        yield f"{name} has {rows} rows, for indices 0 to {rows - 1}, but got index {index}."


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
    noun = "class" if classes == 1 else "classes"
    yield (
        f"The scores {shape} have {classes} {noun}, for labels 0 to {classes - 1}, "
        f"but a label is {label}.{hint}"
    )


def _index(failure: Failure, index: int, size: int) -> Iterator[str]:
    """Name the tensor that holds an index past the end, as in `gather`."""
    operands = failure.operands()
    if not operands:
        return
    indexed, tensor = operands[0]
    shape = shape_of(tensor)
    for name, indices in operands[1:]:
        ends = _range(failure, indices)
        if size in shape and ends and ends[0] <= index <= ends[1]:
            limit = f"{indexed} {shape} has only {size} entries in that dimension"
            yield f"{name} holds the index {index}, but {limit}."
            return


def _one_hot(failure: Failure) -> Iterator[str]:
    call = failure.operation
    operands = failure.operands()
    if not (failure.operation_name == "one_hot" and isinstance(call, ast.Call) and operands):
        return
    name, labels = operands[0]
    ends = _range(failure, labels)
    counts = call.args[1:] or [each.value for each in call.keywords if each.arg == "num_classes"]
    classes = peek(counts[0], failure.scope) if counts else None
    if ends and type(classes) is int and classes > 0:
        yield f"{name} runs from {ends[0]} to {ends[1]}, but {classes} classes allow only 0 to {classes - 1}."


def _range(failure: Failure, tensor: torch.Tensor) -> tuple[int, int] | None:
    """Return the least and the greatest value of an integer tensor, if they can be read."""
    values = failure.values(tensor) if "int" in describe_tensor(tensor).dtype else None
    if values is None or values.low is None or values.high is None:
        return None
    return int(values.low), int(values.high)

"""A loss function, or an embedding, was given the wrong shape or the wrong kind of number."""

import math
from collections.abc import Iterator

import torch

from torchdebug._util.describe import describe_tensor
from torchdebug.errors.discarded import discarded_conversion
from torchdebug.errors.failure import Failure, shape_of, squeezed

_OF_CLASSES = ("cross_entropy", "nll_loss")
_OF_PAIRS = (
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
)
_FOR_RAW_SCORES = " For raw scores use binary_cross_entropy_with_logits (BCEWithLogitsLoss)."


def diagnose(failure: Failure) -> Iterator[str]:
    function, tensors = failure.functional("embedding", *_OF_CLASSES, *_OF_PAIRS)
    if function == "embedding" and "input" in tensors:
        if (dtype := describe_tensor(tensors["input"]).dtype) not in ("int64", "int32"):
            name = failure.name_of(failure.layer) if failure.layer else "An embedding"
            yield f"{name} looks rows up by int64 indices, but got {dtype}. Convert them with `.long()`."
    elif {"input", "target"} <= tensors.keys():
        check = _of_classes if function in _OF_CLASSES else _of_pairs
        yield from check(failure, function, tensors["input"], tensors["target"])


def _of_classes(failure: Failure, function: str, scores: torch.Tensor, target: torch.Tensor) -> Iterator[str]:
    shape = shape_of(scores)
    given = shape_of(target)
    dtype = describe_tensor(target).dtype
    wanted = [*shape[:1], *shape[2:]] if len(shape) > 1 else []
    if "float" not in (kind := describe_tensor(scores).dtype):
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


def _of_pairs(failure: Failure, function: str, output: torch.Tensor, target: torch.Tensor) -> Iterator[str]:
    shape = shape_of(output)
    given = shape_of(target)
    dtype = describe_tensor(target).dtype
    if shape != given and "size" in failure.message:
        is_squeezable = squeezed(shape) == squeezed(given)
        hint = " Squeeze the dimension of size 1, or add it to the other." * is_squeezable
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

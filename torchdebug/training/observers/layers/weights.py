"""Small, evenly spread samples of weights, from which the size of an update is estimated."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from torchdebug._util.describe import sample_of
from torchdebug.watched.statistics import Array

_VALUES_IN_ALL = 2**16
_LEAST_VALUES = 256
_MOST_VALUES = 2048


def samples_of(weights: Sequence[Tensor]) -> list[Tensor]:
    """Return a view of a few values of each weight. The same weights give the same places."""
    each = min(max(_VALUES_IN_ALL // max(len(weights), 1), _LEAST_VALUES), _MOST_VALUES)
    return [_spread(weight, each) for weight in weights]


def _spread(weight: Tensor, most: int) -> Tensor:
    if not weight.is_contiguous():
        return sample_of(weight, most)
    stride = math.ceil(weight.numel() / most)
    while math.gcd(stride, weight.numel()) > 1:  # Or it would keep to a few columns.
        stride += 1
    return weight.view(-1)[::stride]


def update_ratio(sizes: Sequence[int], before: Sequence[Array], after: Sequence[Array]) -> float | None:
    """Return the norm of an update over that of the weights, or None if they were all zero.

    `before` and `after` are samples of tensors that have `sizes` elements.
    """
    weights = 0.0
    update = 0.0
    with np.errstate(all="ignore"):
        for size, old, new in zip(sizes, before, after, strict=True):
            change = new - old
            weights += size * float(old @ old) / len(old)
            update += size * float(change @ change) / len(old)
    return math.sqrt(update / weights) if weights else None

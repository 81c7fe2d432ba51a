"""Notices an update that turns finite weights and gradients into NaNs or infinities, and says why."""

import math
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchdebug._util.describe import describe_tensor
from torchdebug.training.finite.buffers import is_plain_float
from torchdebug.training.finite.check import is_finite, read_largest
from torchdebug.training.state.models import parameters_of


class WeightCheck:
    """A weight may hold -inf on purpose, so only those count that were finite before their first update."""

    def __init__(self) -> None:
        self._was_finite: WeakKeyDictionary[Optimizer, dict[int, bool]] = WeakKeyDictionary()
        self._updated: list[Tensor] = []

    def before_update(self, optimizer: Optimizer) -> None:
        was_finite = self._was_finite.setdefault(optimizer, {})
        weights = [each for each in parameters_of(optimizer) if each.grad is not None]
        new = [each for each in weights if id(each) not in was_finite]
        if new:
            are_all_finite = math.isfinite(read_largest(list(filter(is_plain_float, new))))
            for weight in new:
                was_finite[id(weight)] = is_plain_float(weight) and (are_all_finite or is_finite(weight))
        self._updated = [each for each in weights if was_finite[id(each)]]

    def spoilt(self) -> list[Tensor]:
        """After the update, return the weights that are no longer finite."""
        weights = self._updated
        self._updated = []
        if math.isfinite(read_largest(weights)):
            return []
        return [each for each in weights if not is_finite(each)]


def why_spoilt(optimizer: Optimizer, weight: Tensor) -> Iterator[str]:
    """Yield sentences on what the update did to `weight`."""
    group = next(each for each in optimizer.param_groups if any(weight is other for other in each["params"]))
    dtype = describe_tensor(weight).dtype
    rate = None if group.get("lr") is None else float(group["lr"])
    eps = group.get("eps")
    yield f"It was made by {type(optimizer).__name__}.step, from gradients that were finite when it began."
    if rate is not None and not math.isfinite(rate):
        yield f"The learning rate is {rate}. Check what computes it."
    elif isinstance(eps, int | float) and torch.tensor(eps, dtype=weight.dtype) == 0:
        yield f"In {dtype}, eps={eps:g} is 0, so a small gradient is divided by 0."
        if weight.dtype is torch.float16:
            yield "Keep the weights in float32 and use autocast, or use bfloat16."
    elif rate is not None and weight.grad is not None and is_plain_float(weight.grad):
        largest = read_largest([weight.grad])
        yield f"The learning rate is {rate:g}, and the gradient of a {dtype} weight reached {largest:.4g}."
    yield "These weights are lost: load them from a checkpoint, and make a new optimizer."

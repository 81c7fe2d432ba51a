"""Regression targets that are orders of magnitude larger than the predictions.

Every model starts with small outputs, and many reach large targets in a few hundred steps. So the targets
must be large in themselves, and the gap must last, unless the model ends in a function that bounds it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchdebug._torch_private.loss_calls import LossCall
from torchdebug.training.observers.findings.check import Check
from torchdebug.training.observers.findings.graph import operation, past_rearranging
from torchdebug.watched.readable import is_readable

_BOUNDED = frozenset({"Sigmoid", "Tanh"})
_FAR_OUT_OF_BOUNDS = 10
_LARGE = 1000
_LEAST_BACKWARDS = 16
# The ratios of targets to predictions that are too high when a run ends, and late in one.
_WIDE = 10
_VERY_WIDE = 100
_LATE = 1000


class _Gap(NamedTuple):
    """The mean magnitudes in the loss of one backward."""

    backward: int
    target: float
    prediction: float


class TargetScale(Check):
    kind = "target_scale"

    def start(self) -> None:
        self._gap = _Gap(0, 0, 0)
        """The latest one that was wide."""

    def loss_called(self, call: LossCall) -> None:
        number = self.steps.backwards
        gap = self._gap
        if gap.backward >= _LATE and gap.target > _VERY_WIDE * gap.prediction:
            self._report()
        elif number > gap.backward + _LEAST_BACKWARDS:
            self.is_done = True
        elif call.family == "regression" and call.counts_all and not call.target.requires_grad:
            self._measure(call, number)

    def run_ended(self, error: BaseException | None) -> None:
        is_whole = error is None and not self.steps.is_stopped
        if is_whole and _LEAST_BACKWARDS <= self.steps.backwards <= self._gap.backward + 1:
            self._report()

    def _measure(self, call: LossCall, number: int) -> None:
        if not (is_readable(call.prediction) and is_readable(call.target)):
            return
        target = _magnitude(call.target)
        last = operation(past_rearranging(call.prediction.grad_fn))
        if number == 0 and last in _BOUNDED and _FAR_OUT_OF_BOUNDS < float(target) < math.inf:
            self.report(
                f"The targets are about {float(target):,.0f} in size, but the predictions come from a "
                f"`{last.lower()}` and cannot pass 1. Scale the targets to its range, or remove it."
            )
            return

        def arrive(magnitudes: list[float]) -> None:
            gap = _Gap(number, *magnitudes)
            if max(_LARGE, _WIDE * gap.prediction) < gap.target < math.inf and math.isfinite(gap.prediction):
                self._gap = gap

        self.readback.request([target, _magnitude(call.prediction)], arrive, number)

    def _report(self) -> None:
        gap = self._gap
        prediction = f"{gap.prediction:,.0f}" if gap.prediction >= 1 else f"{gap.prediction:.2g}"
        self.report(
            f"The targets are about {gap.target:,.0f} in size, and after {gap.backward:,} batches the "
            f"predictions only {prediction}, so training is spent on reaching their scale. Standardise the "
            "targets: subtract their mean, and divide by their standard deviation."
        )


def _magnitude(values: Tensor) -> Tensor:
    """Return the mean of the absolute values."""
    total: Tensor = torch.linalg.vector_norm(
        values, 1, dtype=torch.promote_types(values.dtype, torch.float32)
    )
    return total / max(1, values.numel())

"""Regression targets that are orders of magnitude larger than the predictions.

Every model starts with small outputs, and plain SGD reaches large targets in a few steps. So the targets must
be large in themselves, and the gap must last, unless the model ends in a function that bounds its output.
"""

import torch
from torch import Tensor

from torchdebug._torch_private.loss_calls import LossCall
from torchdebug.training.observers.findings.check import Check
from torchdebug.training.observers.findings.graph import operation, past_rearranging
from torchdebug.training.observers.readback import is_readable

_BOUNDED = frozenset({"Sigmoid", "Tanh"})
_FAR_OUT_OF_BOUNDS = 10
_LARGE = 1000
# For the number of a backward, the ratio of targets to predictions that is too high by then.
_TOO_HIGH = {16: 1000, 64: 100}


class TargetScale(Check):
    kind = "target_scale"

    def loss_called(self, call: LossCall) -> None:
        number = self.steps.backwards
        self.is_done = number > max(_TOO_HIGH)
        if call.family != "regression" or not call.counts_all or number not in (0, *_TOO_HIGH):
            return
        if call.target.requires_grad or not (is_readable(call.prediction) and is_readable(call.target)):
            return
        target = _magnitude(call.target)
        prediction = _magnitude(call.prediction)
        last = operation(past_rearranging(call.prediction.grad_fn))
        if last in _BOUNDED and _FAR_OUT_OF_BOUNDS < target < float("inf"):
            self.report(
                f"The targets are about {target:,.0f} in size, but the predictions come from a "
                f"`{last.lower()}` and cannot pass 1. Scale the targets to its range, or remove it."
            )
        elif number in _TOO_HIGH and max(_LARGE, _TOO_HIGH[number] * prediction) < target < float("inf"):
            self.report(
                f"The targets are about {target:,.0f} in size and the predictions only {prediction:,.3g}, so "
                "training is spent on reaching their scale. Standardise the targets: subtract their mean, "
                "and divide by their standard deviation."
            )


def _magnitude(values: Tensor) -> float:
    """Return the mean of the absolute values. This waits for the device."""
    total = torch.linalg.vector_norm(values, 1, dtype=torch.promote_types(values.dtype, torch.float32))
    return float(total) / max(1, values.numel())

"""BatchNorm whose momentum is so low that its running statistics never reach those of the data.

All running statistics start far from the data's, and a low momentum suits a long run. So this is certain only
when the run ends with the gap still open, and the model has been evaluated with it.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.training import is_batch_norm
from torchdebug.training.events import Call
from torchdebug.training.observers.findings.check import Check, SampledBackward
from torchdebug.watched.readable import is_readable

_LOW_MOMENTUM = 0.05
_FIRST_BACKWARD = 16
_LEAST_VALUES = 8
_MOST_LAYERS = 8
# For the typical channel: the error of the mean in standard deviations, and that of the spread as a factor.
_FAR_MEAN = 2
_FAR_SPREAD = 4


@dataclass(frozen=True)
class _Batch:
    """The statistics of a training batch at one layer, on the host."""

    layer: weakref.ref[Any]
    mean: Tensor
    variance: Tensor
    tracked: int
    """The layer's `num_batches_tracked` at the time."""


class StaleBatchNorm(Check):
    kind = "stale_batch_norm"

    def start(self) -> None:
        self._batches: list[_Batch] = []
        """Those of the latest sampled forward that were far from their layers' statistics."""
        self._backward = 0
        self._has_slow_layer = False
        self._was_evaluated = False

    def called(self, call: Call) -> None:
        if self.steps.backwards and not (self._was_evaluated or call.module.training):
            self._was_evaluated = self.state.models.has_trained(call.module)

    def layer_called(self, call: Call) -> None:
        layer: Any = call.module
        if not _is_slow(layer):
            return
        self._has_slow_layer = True
        if self._backward != self.steps.backwards:
            self._backward = self.steps.backwards
            self._batches = []
        if self._backward < _FIRST_BACKWARD or len(self._batches) == _MOST_LAYERS:
            return
        values = next(tensors_in(call.args, 1), None)
        if not is_readable(values) or values.dim() < 2 or values.numel() < _LEAST_VALUES * values.shape[1]:
            return
        variance, mean = torch.var_mean(values, [0, *range(2, values.dim())])
        batch = _Batch(weakref.ref(layer), mean.cpu(), variance.cpu(), int(layer.num_batches_tracked))
        if _gap(layer, batch):
            self._batches.append(batch)

    def before_sampled_backward(self, sampled: SampledBackward) -> None:
        self.is_done = not self._has_slow_layer and self.steps.backwards >= _FIRST_BACKWARD

    def run_ended(self, error: BaseException | None) -> None:
        if not self._was_evaluated or self.steps.is_stopped:
            return
        for batch in self._batches:
            layer = batch.layer()
            if layer is None or layer.momentum is None:
                continue
            tracked = int(layer.num_batches_tracked)
            # Statistics that were reset, or have moved far since, may have followed the weights elsewhere.
            is_comparable = tracked > batch.tracked and (tracked - batch.tracked) * layer.momentum < 1
            if is_comparable and (gap := _gap(layer, batch)):
                self.report(
                    f"The running statistics of {self.names.module(layer)} are far from the training data's: "
                    f"{gap}. So the model does worse in eval mode. With `momentum={layer.momentum:g}`, "
                    f"{tracked:,} batches are too few: use the default of 0.1, or recompute the statistics "
                    "with `torch.optim.swa_utils.update_bn`."
                )
                return


def _is_slow(layer: Any) -> bool:
    if not (is_batch_norm(layer) and layer.training and is_readable(layer.running_mean)):
        return False
    is_tracking = layer.track_running_stats and layer.momentum is not None
    return bool(is_tracking and 0 < layer.momentum < _LOW_MOMENTUM)  # Zero freezes them on purpose.


def _gap(layer: Any, batch: _Batch) -> str | None:
    """Say how the layer's running statistics differ from the batch's, if they are far apart."""
    assumed = (layer.running_var.cpu().float() + layer.eps).sqrt()
    actual = (batch.variance.float() + layer.eps).sqrt()
    distance = (layer.running_mean.cpu().float() - batch.mean.float()).abs()
    offset = float((distance / torch.maximum(assumed, actual)).median())
    ratio = float((assumed / actual).median())
    if offset > _FAR_MEAN:
        return f"the mean is off by {offset:.1f} standard deviations"
    if ratio > _FAR_SPREAD:
        return f"the standard deviation is {ratio:.0f} times too large"
    if 0 < ratio < 1 / _FAR_SPREAD:
        return f"the standard deviation is {1 / ratio:.0f} times too small"
    return None

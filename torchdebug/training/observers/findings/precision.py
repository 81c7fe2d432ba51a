"""Checks for the faults of half precision and of loss scaling."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from torchdebug._torch_private.gradients import partial_norms, scale_of
from torchdebug._torch_private.training import Backward
from torchdebug.reports.run import StepRecord
from torchdebug.training.observers.findings.check import Check
from torchdebug.training.observers.findings.divergence import RATE_KINDS
from torchdebug.training.observers.layers.weights import samples_of
from torchdebug.training.state.layers import LayerRecord, LayerSample
from torchdebug.training.state.models import parameters_of
from torchdebug.watched.readable import is_readable
from torchdebug.watched.statistics import Array, values_of

KEEP_FLOAT32 = (
    "Keep the trained weights in float32, and use autocast with a GradScaler (`fp16=True` in Trainer)."
)

_FIRST_UPDATES = 3
# What Adam, RMSprop, Adamax and Adagrad divide by.
_DIVISORS = ("exp_avg_sq", "square_avg", "exp_inf", "sum")
_ROUNDS_TO_ZERO = 2**-25
# Without weights, not even `exp` overflows below this. An infinity is then a mask, or a division by zero.
_LEAST_TO_OVERFLOW = 11
_RECENT_STEPS = 4

_MOST_WEIGHTS = 16
_LEAST_VALUES = 100
_MOSTLY_LOST = 0.75

# A scaler overflows in its first steps, while it looks for a scale.
_STEPS_TO_SETTLE = 32
_TINY_NORM = 0.009
_SHRUNK = 10


class Float16Adam(Check):
    """An optimizer that divides by float16 state, in which both the state and `eps` have rounded to zero.

    Eight-bit optimizers and master weights keep their state in other types, and a larger `eps` is safe.
    """

    kind = "float16_adam"

    def start(self) -> None:
        self._updates = 0

    def after_update(self, optimizer: Optimizer) -> None:
        self._updates += 1
        self.is_done = self._updates >= _FIRST_UPDATES
        for group in optimizer.param_groups:
            eps = group.get("eps")
            if not isinstance(eps, float) or eps > _ROUNDS_TO_ZERO:
                continue
            states = [optimizer.state.get(weight, {}) for weight in group["params"]]
            divisors = [state.get(key) for state in states for key in _DIVISORS]
            halves = [each for each in divisors if is_readable(each) and each.dtype is torch.float16]
            if any(each.amin() == 0 for each in halves):
                self.report(
                    f"`{self.names.optimizer(optimizer)}` ({type(optimizer).__name__}) updates float16 "
                    f"weights. In float16 its `eps={eps:g}` and small squared gradients round to zero, so "
                    f"the weights blow up or become NaN at any learning rate. {KEEP_FLOAT32}"
                )
                return


class Float16Overflow(Check):
    """A layer that turns a finite input into a float16 infinity, in a step whose loss is not finite.

    Masks hold infinities too, and T5 clamps its own, but then the loss is finite.
    """

    kind = "float16_overflow"

    def start(self) -> None:
        self._examined: LayerSample | None = None

    def after_backward(self, backward: Backward) -> None:
        self._conclude()

    def step_ended(self, record: StepRecord) -> None:
        losses = [each.loss for each in self.steps.history.records[-_RECENT_STEPS:] if each.loss is not None]
        if losses and not math.isfinite(losses[-1]):
            self.state.layers.ask_for(record.step + 1)

    def run_ended(self, error: BaseException | None) -> None:
        self._conclude()

    def _conclude(self) -> None:
        sample = self.state.layers.latest_forward
        if sample is None or sample is self._examined:
            return
        if self._examined is None:
            self.is_done = all(layer.largest_input is None for layer in sample.layers)
        self._examined = sample
        if sample.loss is None or math.isfinite(sample.loss) or self.has_found(Float16Adam.kind, *RATE_KINDS):
            return
        layer = _overflowed(sample.layers)
        if layer is not None:
            word = "NaN" if math.isnan(sample.loss) else "infinite"
            self.report(
                f"The output of `{layer.name}` overflows float16, whose range ends at 65,504, so the loss is "
                f"{word}. Its input reached {layer.largest_input:,.4g}. A GradScaler cannot help with that: "
                "use bfloat16 if the device has it, or compute this layer in float32.",
                sample.step,
            )


def _overflowed(layers: Sequence[LayerRecord]) -> LayerRecord | None:
    """Return the first layer whose output is not finite, if that is an infinity made from a finite input."""
    for layer in layers:
        if layer.output is not None and not math.isfinite(layer.output.largest):
            least = 0 if layer.has_weights else _LEAST_TO_OVERFLOW
            could_overflow = layer.largest_input is not None and least < layer.largest_input < math.inf
            return layer if could_overflow and math.isinf(layer.output.largest) else None
    return None


class RoundedUpdates(Check):
    """Updates so small beside bfloat16 weights that most leave the weight as it was.

    They are small on purpose in a warm-up and near the end, so only the first updates at the full rate count.
    Other libraries' optimizers may carry the remainder over, or round at random.
    """

    kind = "rounded_updates"

    def start(self) -> None:
        self._rates: dict[int, float] = {}
        """The last learning rate of each optimizer, by its id."""
        self._before: list[Array] = []
        self._updates = 0

    def before_update(self, optimizer: Optimizer) -> None:
        self._before = []
        is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        if not (is_torchs and any(each.dtype is torch.bfloat16 for each in parameters_of(optimizer))):
            self.is_done = id(optimizer) in self._rates
            self._rates[id(optimizer)] = 0
            return
        group = optimizer.param_groups[0]
        rate = group.get("lr")
        if not isinstance(rate, float):  # Reading a tensor would wait for the device.
            self.is_done = True
            return
        has_settled = 0 < rate <= self._rates.get(id(optimizer), 0) and rate >= group.get("initial_lr", 0) / 2
        self._rates[id(optimizer)] = rate
        if has_settled:
            self._before = [values_of(each.clone()) for each in samples_of(_some_weights(optimizer))]
            self.is_done = not self._before

    def after_update(self, optimizer: Optimizer) -> None:
        if not self._before:
            return
        weights = _some_weights(optimizer)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        is_pushed = np.concatenate([values_of(each) != 0 for each in samples_of(gradients)])
        after = np.concatenate([values_of(each) for each in samples_of(weights)])
        is_same = np.concatenate(self._before) == after
        bfloat16_share = _share_in_bfloat16(parameters_of(optimizer))
        lost = bfloat16_share * is_same[is_pushed].mean() if is_pushed.sum() >= _LEAST_VALUES else 0
        self._updates += 1
        norms = [record.grad_norm for record in self.steps.history.records[-_RECENT_STEPS:]]
        self.is_done = lost < _MOSTLY_LOST or self._updates == _FIRST_UPDATES
        if lost >= _MOSTLY_LOST and self.is_done and any(0 < (norm or 0) < math.inf for norm in norms):
            self.report(
                f"The weights of `{self.names.optimizer(optimizer)}` are bfloat16, which keeps under three "
                f"digits, so at a learning rate of {self._rates[id(optimizer)]:.3g} about {lost:.0%} of "
                "their updates are rounded away. Keep the trained weights in float32 (`dtype=torch.float32` "
                "in `from_pretrained`) and use autocast (`bf16=True` in Trainer), or train a LoRA adapter."
            )


def _some_weights(optimizer: Optimizer) -> list[Tensor]:
    """Return a few of its bfloat16 matrices that have gradients, from all depths."""
    weights = [
        weight
        for weight in parameters_of(optimizer)
        if weight.dtype is torch.bfloat16 and weight.dim() > 1 and weight.grad is not None
    ]
    weights = [each for each in weights if is_readable(each) and is_readable(each.grad)]
    return weights[:: math.ceil(len(weights) / _MOST_WEIGHTS) or 1]


def _share_in_bfloat16(weights: list[Tensor]) -> float:
    trained = [each for each in weights if each.grad is not None]
    in_bfloat16 = sum(each.numel() for each in trained if each.dtype is torch.bfloat16)
    return in_bfloat16 / sum(each.numel() for each in trained)


class ClippedWhileScaled(Check):
    """Gradients that are clipped before a GradScaler has unscaled them, which leaves next to nothing.

    It is right to clip them at the limit times the scale, or to call `clip_grad_norm_` only for the norm.
    """

    kind = "clipped_while_scaled"

    def start(self) -> None:
        self._is_scaled = False
        self._clipped: tuple[set[int], float] | None = None
        """The ids of the gradients that were clipped while scaled, and their norm before that."""

    def before_backward(self, backward: Backward) -> None:
        self._is_scaled = backward.is_scaled
        self.is_done = self.steps.count > _STEPS_TO_SETTLE
        self._clipped = None

    def gradients_measured(self, gradients: Sequence[Tensor], norm: Tensor) -> None:
        if self._is_scaled and is_readable(norm):
            self._clipped = set(map(id, gradients)), float(norm)

    def gradients_unscaled(self, scaler: GradScaler) -> None:
        self.before_scaled_step(scaler)

    def before_scaled_step(self, scaler: GradScaler) -> None:
        self._is_scaled = False
        scale = scale_of(scaler)
        if self._clipped is None or scale is None:
            return
        ids, before = self._clipped
        self._clipped = None
        self.is_done = math.isfinite(before)
        gradients = [each.grad for _, each in self.state.models.parameters() if id(each.grad) in ids]
        after = math.hypot(*map(float, partial_norms([each for each in gradients if is_readable(each)])))
        factor = float(scale)
        if _SHRUNK * after < before < math.inf and 0 < after < _TINY_NORM * factor:
            self.report(
                f"The gradients are clipped while they are still scaled by {factor:,.0f}, so the update "
                f"gets a norm of {after / factor:.2g} where the true one is {before / factor:.2g}. Call "
                "`scaler.unscale_(optimizer)` before `clip_grad_norm_`."
            )

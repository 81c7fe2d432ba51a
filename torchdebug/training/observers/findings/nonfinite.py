"""Checks for a loss, or gradients, that are NaN or infinite."""

import math
from collections.abc import Iterable
from functools import partial
from itertools import islice

import torch
from torch import Tensor
from torch.amp import GradScaler

from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.graph import roots_of, saved_values, walk
from torchdebug._torch_private.training import Backward
from torchdebug.training.events import Call
from torchdebug.training.observers.findings.check import Check
from torchdebug.training.observers.findings.cross_entropy import IgnoredLabels
from torchdebug.training.observers.findings.graph import operation
from torchdebug.training.observers.findings.precision import KEEP_FLOAT32, Float16Adam, Float16Overflow
from torchdebug.watched.readable import is_readable

_MOST_TENSORS = 4
_NEAREST_NODES = 4
_WITH_TARGETS = frozenset({"MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropyWithLogits"})
_DIVERGED = 1000
_LEAST_FALLS = 10
_COLLAPSED_SCALE = 2**-4
_RECENT_STEPS = 4


class NonfiniteLoss(Check):
    """The first loss that is NaN or infinite, and whether the batch or the weights were so already.

    An accelerator tells of the loss some steps late, when the batch has gone. So each batch is summed as it
    comes in, and the sums travel with the loss. Under a GradScaler it is the unscaled loss that counts.
    """

    kind = "nonfinite_loss"

    def start(self) -> None:
        self.is_done = self.state.options.check_finite  # Its error says more.
        self._bad: dict[int, str] = {}
        """By the number of the backward: which part of its batch was not finite."""
        self._first: tuple[int, int, float] | None = None
        """The backward, the step and the loss."""

    def called(self, call: Call) -> None:
        if call.is_training:
            inputs = list(islice(tensors_in((call.args, call.kwargs), 3), _MOST_TENSORS))
            self._probe("the model's input", inputs[:1], allows_infinity=False)
            self._probe("the model's input", inputs[1:], allows_infinity=True)  # Masks hold infinities.

    def before_backward(self, backward: Backward) -> None:
        for node in islice(walk(roots_of(backward.roots)), _NEAREST_NODES):
            if operation(node) in _WITH_TARGETS:
                for value in saved_values(node):
                    if value.name == "target":
                        self._probe("the target", value.held, allows_infinity=False)
        if losses := [each for each in backward.losses if is_readable(each) and each.numel() == 1]:
            number = self.steps.backwards
            self.readback.request(losses, partial(self._loss_read, number, self.steps.count + 1), number + 1)

    def after_backward(self, backward: Backward) -> None:
        self._conclude()

    def run_ended(self, error: BaseException | None) -> None:
        self._conclude()

    def rewound(self) -> None:
        self._bad = {number: part for number, part in self._bad.items() if number < self.steps.backwards}

    def _probe(self, part: str, tensors: Iterable[Tensor], *, allows_infinity: bool) -> None:
        """Sum the tensors that are data, and remember this part of the batch if a sum is not finite."""
        number = self.steps.backwards

        def read(sums: list[float]) -> None:
            if any(math.isnan(each) or (math.isinf(each) and not allows_infinity) for each in sums):
                self._bad.setdefault(number, part)

        if data := [each for each in tensors if is_readable(each) and each.grad_fn is None]:
            self.readback.request([each.sum(dtype=_wide(each)) for each in data], read, number + 1)

    def _loss_read(self, number: int, step: int, losses: list[float]) -> None:
        if self._first is None and not math.isfinite(sum(losses)):
            self._first = number, step, sum(losses)

    def _conclude(self) -> None:
        if self._first is None:
            return
        self.is_done = True
        if not self.has_found(IgnoredLabels.kind, Float16Adam.kind, Float16Overflow.kind):
            number, step, loss = self._first
            word = "NaN" if math.isnan(loss) else "infinite"
            self.report(f"The loss is {word} for the first time. {self._cause(number, step)}", step)

    def _cause(self, number: int, step: int) -> str:
        if number in self._bad:
            return f"The batch already held a NaN or an infinity, in {self._bad[number]}: clean the data."
        losses = [each.loss for each in self.steps.history.records if each.step < step and each.loss]
        if losses and losses[-1] > _DIVERGED * max(1, abs(losses[0])):
            return (
                f"It had grown from {losses[0]:.3g} to {losses[-1]:.3g}, so training diverged. Lower the "
                "learning rate or clip the gradients."
            )
        weights = {name: each for name, each in self.state.models.parameters() if is_readable(each)}
        name = next(
            (name for name, each in weights.items() if not each.sum(dtype=_wide(each)).isfinite()), None
        )
        if name is not None and (number == self.steps.backwards or self._had_bad_gradients(step - 1)):
            advice = "Lower the learning rate or clip the gradients."
            if weights[name].dtype is torch.float16:
                advice = f"It is float16, in which updates easily overflow. {KEEP_FLOAT32}"
            return (
                f"The weights already held a NaN or an infinity, first in `{name}`. {advice} "
                "`--check-finite` stops at the update that spoils them."
            )
        if name is not None and step == 1:  # An update has been made since, so there is no telling.
            return "The model's input was finite. `--check-finite` finds the operation that made it."
        return (
            "Neither the model's input nor the weights held a NaN or an infinity. Look for `log(0)`, a "
            "division by zero, a bad target or a learning rate so high that values overflow; "
            "`--check-finite` finds the operation."
        )

    def _had_bad_gradients(self, step: int) -> bool:
        records = reversed(self.steps.history.records)
        norm = next((each.grad_norm for each in records if each.step == step), None)
        return norm is not None and not math.isfinite(norm)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


class ScaleCollapse(Check):
    """A GradScaler that skips every step, while its scale falls towards zero.

    A healthy one skips steps too, at the start and now and then, until it finds a scale that works.
    """

    kind = "scale_collapse"

    def start(self) -> None:
        self._scale = math.inf
        self._falls = 0

    def before_scaled_step(self, scaler: GradScaler) -> None:
        if self.has_found(Float16Overflow.kind):
            self.is_done = True
            return
        # Reading the scale waits for the device, so it is done only while no step has finite gradients.
        norms = [record.grad_norm for record in self.steps.history.records[-_RECENT_STEPS:]]
        if not norms or any(norm is not None and math.isfinite(norm) for norm in norms):
            self._falls = 0
            return
        earlier = self._scale
        self._scale = scaler.get_scale()
        if self._scale < earlier:
            self._falls += 1
        if self._falls >= _LEAST_FALLS and self._scale < _COLLAPSED_SCALE:
            names = [f"`{name}`" for name, value in self.names.variables() if value is scaler]
            name = names[0] if names else "The GradScaler"
            self.report(
                f"{name} skips every update, and its scale has collapsed to {self._scale:.2g}: the "
                "gradients are NaN or infinite at any scale. Use bfloat16, or run without the scaler under "
                "`--check-finite` to find the operation."
            )

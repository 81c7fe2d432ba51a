"""Recording each step's loss, learning rate and gradient norm."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Real

from torch import Tensor, nn, strided
from torch.amp import GradScaler
from torch.optim import Optimizer

from torchdebug._torch_private.distributed import is_sharded
from torchdebug._torch_private.gradients import partial_norms, scale_of
from torchdebug._torch_private.training import Backward
from torchdebug.reports.run import StepRecord
from torchdebug.training.events import Observer
from torchdebug.training.observers.isolation import survives
from torchdebug.training.observers.readback import Readback
from torchdebug.training.state import RunState
from torchdebug.training.state.models import parameters_of
from torchdebug.watched.readable import is_readable


class _Figures:
    """The loss, learning rate and gradient norm of one step, filled in as the device delivers them."""

    def __init__(self) -> None:
        self.losses: dict[int, list[float]] = {}
        """By the number of the backward. The parts of a split batch share one."""
        self.rates: list[float] = []
        self.norms: dict[int | None, list[float]] = {}
        """By the id of the optimizer. Those under None are for a loop that has none."""

    def add_loss(self, backward: int, values: list[float]) -> None:
        self.losses.setdefault(backward, []).append(sum(values))

    def set_norm(self, key: int | None, values: list[float]) -> None:
        self.norms[key] = values

    def totals(self) -> tuple[float | None, float | None, float | None]:
        losses = [sum(parts) / len(parts) for parts in self.losses.values()]
        norms = [each for values in self.norms.values() for each in values]
        return (
            sum(losses) if losses else None,
            next(iter(self.rates), None),
            math.hypot(*norms) if norms else None,
        )


class StepFigures(Observer):
    """Adds the figures to the history. All go through the `Readback`, so that they arrive in order."""

    def __init__(self, state: RunState, readback: Readback) -> None:
        self._steps = state.steps
        self._models = state.models
        self._log = state.log
        self._readback = readback
        self._figures = _Figures()
        self._clipped: list[tuple[set[int], list[float]]] = []
        """The ids of the gradients that were clipped together since the last backward, and their norm."""
        self._scaled_norms: list[list[float]] = []
        """Those of the norms that still include a GradScaler's factor."""
        self._is_working = True
        self._is_sharded = False
        self._is_scaled = False

    def model_found(self, model: nn.Module) -> None:
        self._is_sharded |= is_sharded(model)  # The norm of one rank's shard would mislead.

    def before_backward(self, backward: Backward) -> None:
        if backward.accumulates:
            self._clipped = []
            self._scaled_norms = []
            self._is_scaled = backward.is_scaled
            self._safely(self._read_loss, backward.losses)

    def after_backward(self, backward: Backward) -> None:
        if not (self._models.expects_updates or self._is_scaled):
            self._safely(self._read_norm, None, (each for _, each in self._models.parameters()))

    def gradients_unscaled(self, scaler: GradScaler) -> None:
        self._is_scaled = False
        self.before_scaled_step(scaler)

    def before_scaled_step(self, scaler: GradScaler) -> None:
        if self._scaled_norms:
            self._safely(self._unscale_norms, scaler)

    def gradients_measured(self, gradients: Sequence[Tensor], norm: Tensor) -> None:
        self._safely(self._read_clipped, gradients, norm)

    def before_update(self, optimizer: Optimizer) -> None:
        self._safely(self._read_update, optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self._safely(self._read_rate, optimizer)

    def so_far(self) -> tuple[float | None, float | None]:
        """Return the loss and the gradient norm of the step under way. This waits for the device."""
        self._safely(self._readback.finish)
        loss, _, norm = self._figures.totals()
        return loss, norm

    def step_ended(self, record: StepRecord) -> None:
        figures = self._figures
        self._figures = _Figures()
        annotate = partial(self._steps.history.annotate, record.step)
        self._safely(self._request, [], lambda _: annotate(*figures.totals()))

    def rewound(self) -> None:
        self._readback.rewind(self._steps.backwards)
        earlier = self._figures.losses
        for number in [number for number in earlier if number >= self._steps.backwards]:
            del earlier[number]
        self._figures.rates = []
        self._figures.norms = {}

    def run_ended(self, error: BaseException | None) -> None:
        self._safely(self._readback.finish)

    def _read_loss(self, losses: list[Tensor]) -> None:
        if losses and all(is_readable(loss) and loss.numel() == 1 for loss in losses):
            number = self._steps.backwards
            self._readback.request(losses, partial(self._figures.add_loss, number), number + 1)

    def _read_clipped(self, gradients: Sequence[Tensor], norm: Tensor) -> None:
        if is_readable(norm):
            values: list[float] = []
            self._clipped.append((set(map(id, gradients)), values))
            self._request([norm], values.extend)
            if self._is_scaled:
                self._scaled_norms.append(values)

    def _unscale_norms(self, scaler: GradScaler) -> None:
        norms = self._scaled_norms
        self._scaled_norms = []

        def divide(scales: list[float]) -> None:
            for values in norms:
                values[:] = [value / scale for value in values for scale in scales if scale]

        scale = scale_of(scaler)
        self._request([] if scale is None else [scale], divide)

    def _read_rate(self, optimizer: Optimizer) -> None:
        figures = self._figures
        if isinstance(rate := optimizer.param_groups[0].get("lr"), Real):
            self._request([], lambda _: figures.rates.append(float(rate)))
        elif is_readable(rate):
            self._request([rate], figures.rates.extend)

    def _read_update(self, optimizer: Optimizer) -> None:
        figures = self._figures
        self._request([], lambda _: figures.set_norm(None, []))  # The loop has an optimizer after all.
        # A fused optimizer is handed the scale, and unscales the gradients itself.
        self._read_norm(id(optimizer), parameters_of(optimizer), getattr(optimizer, "grad_scale", None))

    def _read_norm(self, key: int | None, weights: Iterable[Tensor], scale: Tensor | None = None) -> None:
        if self._is_sharded:
            return
        gradients = [gradient for each in weights if (gradient := each.grad) is not None]
        figures = self._figures
        for clipped, norm in self._clipped:
            if clipped == set(map(id, gradients)):
                self._request([], lambda _: figures.set_norm(key, norm))  # noqa: B023
                return
        if all(map(is_readable, gradients[:1])) and all(map(_is_dense, gradients)):
            norms = [each if scale is None else each / scale for each in partial_norms(gradients)]
            self._request(norms, partial(figures.set_norm, key))

    def _request(self, scalars: list[Tensor], then: Callable[[list[float]], None]) -> None:
        self._readback.request(scalars, then, self._steps.backwards)

    def _safely(self, action: Callable[..., object], *args: object) -> None:
        self._is_working = self._is_working and survives(self._log, "Recording the loss", action, *args)


def _is_dense(gradient: Tensor) -> bool:
    """The part of `is_readable` that can differ within a model. The whole is too slow for each gradient."""
    return type(gradient) is Tensor and gradient.layout is strided and gradient.untyped_storage().nbytes() > 0

"""Follows the events of a run, and has the layers measured in the steps that are sampled."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from torchdebug._torch_private.gradients import scale_of
from torchdebug._torch_private.training import Backward
from torchdebug.reports.run import StepRecord
from torchdebug.training.events import Call, Observer
from torchdebug.training.observers.isolation import survives
from torchdebug.training.observers.layers.step import SampledStep
from torchdebug.training.observers.readback import Readback
from torchdebug.training.state import RunState
from torchdebug.watched.statistics import OutputMeter


class LayerSampler(Observer):
    """Fills `report.layers`. It puts no hook on a module, and never waits for the device."""

    def __init__(self, state: RunState, readback: Readback) -> None:
        self._state = state
        self._readback = readback
        self._meter = OutputMeter()
        self._step: SampledStep | None = None
        self._is_working = True
        self._has_new_gradients = False
        self._are_scaled = False

    @contextmanager
    def around_run(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._drop_step()

    def around_call(self, call: Call) -> None:
        if not call.is_outermost:
            return
        steps = self._state.steps
        is_due = self._is_working and self._state.layers.is_due(steps.count + 1)
        self.wants_submodules = False
        if is_due and call.is_training and not steps.is_around_loop:
            if self._step is None:
                self._step = SampledStep(self._state, self._readback, self._meter)
            if self._step.is_new(call.module):
                self.wants_submodules = True
                self._safely(self._step.add_model, call.module)

    def layer_returned(self, call: Call, result: object) -> None:
        if self._step is not None:
            self._safely(self._step.measure_output, call, result)

    def before_backward(self, backward: Backward) -> None:
        if self._step is not None and backward.accumulates:
            self._safely(self._step.send_outputs, backward)

    def after_backward(self, backward: Backward) -> None:
        if self._step is not None:
            self._has_new_gradients = True
            self._are_scaled = backward.is_scaled
            if not self._state.models.expects_updates:  # No later event may come.
                self._measure_gradients()

    def gradients_measured(self, gradients: Sequence[Tensor], norm: Tensor) -> None:
        self._measure_gradients()

    def gradients_unscaled(self, scaler: GradScaler) -> None:
        self._unscale(scaler)

    def before_scaled_step(self, scaler: GradScaler) -> None:
        self._unscale(scaler)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._step is not None:
            self._measure_gradients()
            self._safely(self._step.before_update, optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        if self._step is not None:
            self._safely(self._step.after_update, optimizer)

    def step_ended(self, record: StepRecord) -> None:
        self._finish_step()

    def rewound(self) -> None:
        self._drop_step()
        self._state.layers.forget_after(self._state.steps.count)

    def run_ended(self, error: BaseException | None) -> None:
        if error is not None and self._state.steps.has_backward:  # The step that failed is the one to see.
            self._measure_gradients()
            self._finish_step()
        self._safely(self._readback.finish)

    def report_fields(self) -> dict[str, Any]:
        return {"layers": self._state.layers.rows}

    def _measure_gradients(self) -> None:
        """Measure them once for each backward, at the last moment before they are clipped or used."""
        step = self._step
        if step is not None and self._has_new_gradients:
            self._has_new_gradients = False
            self._safely(lambda: step.measure_gradients(are_scaled=self._are_scaled))

    def _unscale(self, scaler: GradScaler) -> None:
        if self._step is not None:
            self._measure_gradients()
            self._safely(self._step.unscale_gradients, scale_of(scaler))

    def _finish_step(self) -> None:
        if self._step is not None:
            self._safely(self._step.finish)
            self._drop_step()

    def _drop_step(self) -> None:
        self._step = None
        self._has_new_gradients = False
        self._meter.forget()

    def _safely(self, action: Callable[..., object], *args: object) -> None:
        self._is_working = self._is_working and survives(
            self._state.log, "Sampling the layers", action, *args
        )

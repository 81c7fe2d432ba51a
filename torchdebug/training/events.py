"""The events of a run. Everything that watches a run, or acts on one, is a `Subscriber`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from torchdebug._torch_private.training import Backward
from torchdebug.reports.decision import Decision
from torchdebug.reports.finding import Finding
from torchdebug.reports.run import StepRecord

Around: TypeAlias = AbstractContextManager[object] | None


class Call(NamedTuple):
    """A call of a module."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_outermost: bool
    is_training: bool
    """Whether gradients are on, and the outermost module or one of its inputs needs them."""


class Subscriber:
    """Override the events that you need. They come on the run's own thread, in the order of subscription.

    A method whose name starts with `around` may return a context manager, which is entered for the event.
    """

    wants_submodules = False
    """Whether `around_call` is also for the calls inside a training call. That costs time, so turn it off."""

    def around_run(self) -> Around:
        return None

    def model_found(self, model: nn.Module) -> None:
        """The user has named this model, or it is about to be trained for the first time."""

    def device_selected(self, *, has_changed: bool) -> None:
        """The first training, or an evaluation before it, has shown which device to watch."""

    def around_call(self, call: Call) -> Around:
        return None

    def call_returned(self, result: object) -> None:
        """An outermost call has returned this. Do not keep it."""

    def before_backward(self, backward: Backward) -> None:
        """`backward.accumulates` is false for `torch.autograd.grad`."""

    def around_backward(self, backward: Backward, *, is_nested: bool) -> Around:
        """A nested backward, as reentrant checkpointing makes, may be on the engine's own thread."""
        return None

    def after_backward(self, backward: Backward) -> None:
        """Gradients have been accumulated."""

    def gradients_unscaled(self, scaler: GradScaler) -> None:
        """An enabled GradScaler is about to unscale."""

    def gradients_measured(self, gradients: Sequence[Tensor], norm: Tensor) -> None:
        """`clip_grad_norm_` has computed their 2-norm, and is about to clip them."""

    def before_zero_grad(self, optimizer: Optimizer) -> None:
        """This does not come for `model.zero_grad()`."""

    def before_scaled_step(self, scaler: GradScaler) -> None:
        """An enabled GradScaler is about to step an optimizer, or to skip it."""

    def before_update(self, optimizer: Optimizer) -> None:
        """No weight has been written yet, so raising an error here prevents the update."""

    def update_started(self, optimizer: Optimizer) -> None:
        """From here on the weights may have changed. This must not raise."""

    def after_update(self, optimizer: Optimizer) -> None:
        """The update is complete."""

    def update_abandoned(self, optimizer: Optimizer) -> None:
        """The update began and never ended."""

    def data_taken(self, tensor: Tensor, data: Tensor) -> None:
        """`tensor.data` was read, on any thread. A write to the result bumps no version."""

    def data_replaced(self, tensor: Tensor, data: Tensor) -> None:
        """`tensor.data` is about to be assigned, on any thread."""

    def prompt_opened(self) -> None:
        """The user is about to type at a `debug_shell`."""

    def step_ended(self, record: StepRecord) -> None:
        """This comes for every step, so it must be quick."""

    def epoch_ended(self, number: int) -> None:
        """Epochs are counted from 1."""

    def cache_reset(self) -> None:
        """Caches have been reset, as `--reset` asks."""

    def decided(self, decision: Decision) -> None:
        """This comes once for a decision, and again with its outcome."""

    def found(self, finding: Finding) -> None:
        """A check is certain of a fault. This comes once for each kind."""

    def rewound(self) -> None:
        """The run has gone back to the start of a retry unit, and the count of steps with it."""

    def forked(self) -> None:
        """This is a forked process, such as a DataLoader's worker. It has the run, but trains nothing."""

    def run_ended(self, error: BaseException | None) -> None:
        """The last step has ended. This is skipped if the model never ran, or if the device is broken."""

    def report_fields(self) -> dict[str, Any]:
        """Return this subscriber's part of the `RunReport`, which may be asked for at any time."""
        return {}

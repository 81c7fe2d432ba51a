"""The events of a run, and the two kinds of class that receive them.

An `Actor` changes what the run does: it opens checkpoint scopes, frees memory, or prevents an update. An
`Observer` only reads. Each event goes to all actors before any observer, so an observer always sees the run
as the actors have left it. Within a kind, no class may count on getting an event before another. Where that
order matters there are separate events, as around an update.
"""

from collections.abc import Iterator, Sequence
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
    """The events that actors and observers both receive, on the run's own thread. Override those you need.

    A method whose name starts with `around` may return a context manager, which is entered for the event.
    """

    wants_submodules = False
    """Whether `around_call` is also for the calls inside a training call. That costs time, so turn it off."""

    def around_run(self) -> Around:
        """The run is starting. None of the user's code has run yet."""
        return None

    def model_found(self, model: nn.Module) -> None:
        """The user has named this model, or it is about to be trained for the first time."""

    def device_selected(self, *, has_changed: bool) -> None:
        """The first training, or an evaluation before it, has shown which device to watch."""

    def around_call(self, call: Call) -> Around:
        """A module is being called from outside any other, or inside one if `wants_submodules` is set."""
        return None

    def layer_returned(self, call: Call, result: object) -> None:
        """A training call, or any call inside one, has returned this. It needs `wants_submodules`."""

    def call_returned(self, result: object) -> None:
        """An outermost call has returned this. Do not keep it."""

    def before_backward(self, backward: Backward) -> None:
        """Backward is about to run. `backward.accumulates` is false for `torch.autograd.grad`."""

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
        """The optimizer is about to clear its gradients. This does not come for `model.zero_grad()`."""

    def before_scaled_step(self, scaler: GradScaler) -> None:
        """An enabled GradScaler is about to step an optimizer, or to skip it."""

    def before_update(self, optimizer: Optimizer) -> None:
        """The optimizer has been asked to step, and has written nothing. An actor may yet prevent it."""

    def after_update(self, optimizer: Optimizer) -> None:
        """The update is complete."""

    def step_ended(self, record: StepRecord) -> None:
        """A training step is over. This comes for every step, so it must be quick."""

    def epoch_ended(self, number: int) -> None:
        """An epoch is over. Epochs are counted from 1."""

    def cache_reset(self) -> None:
        """Caches have been reset, as `--reset` asks."""

    def decided(self, decision: Decision) -> None:
        """Memory has run out. This comes once for the decision, and again with its outcome."""

    def found(self, finding: Finding) -> None:
        """A check is certain of a fault. This comes once for each kind."""

    def rewound(self) -> None:
        """A step or an epoch is about to run again, and the count of steps has gone back with it."""

    def forked(self) -> None:
        """This is a forked process, such as a DataLoader's worker. It has the run, but trains nothing."""

    def run_ended(self, error: BaseException | None) -> None:
        """The last step has ended. This is skipped if the model never ran, or if the device is broken."""

    def report_fields(self) -> dict[str, Any]:
        """Return this subscriber's part of the `RunReport`, which may be asked for at any time."""
        return {}


class Observer(Subscriber):
    """Reads the run and reports on it, without changing what it computes."""


class Actor(Subscriber):
    """Changes what the run does. It receives the further events below."""

    def check_backward(self, backward: Backward) -> None:
        """Everyone has had `after_backward`. Raising here keeps the rest of the step from running."""

    def check_update(self, optimizer: Optimizer) -> None:
        """Everyone has had `before_update`. Raising here prevents the update, with no weight written."""

    def confirm_update(self, optimizer: Optimizer) -> None:
        """No actor of this process has objected to the update. Other ranks can be asked now."""

    def update_started(self, optimizer: Optimizer) -> None:
        """From here on the weights may have changed. This must not raise."""

    def check_weights(self, optimizer: Optimizer) -> None:
        """Everyone has had `after_update`. Raising here keeps the rest of the step from running."""

    def update_skipped(self, optimizer: Optimizer) -> None:
        """A GradScaler has found gradients that are not finite, and has not called the optimizer."""

    def update_abandoned(self, optimizer: Optimizer) -> None:
        """The update began and never ended."""

    def data_taken(self, tensor: Tensor, data: Tensor) -> None:
        """`tensor.data` was read, on any thread. A write to the result bumps no version."""

    def data_replaced(self, tensor: Tensor, data: Tensor) -> None:
        """`tensor.data` is about to be assigned, on any thread."""

    def around_suspension(self) -> Around:
        """The user is about to run code that the run does not see, as at a `debug_shell` prompt."""
        return None


class Subscribers:
    """Those of one run. Iterating gives the actors and then the observers, however they were added."""

    def __init__(self) -> None:
        self.actors: list[Actor] = []
        self._all: list[Subscriber] = []

    def add(self, *subscribers: Actor | Observer) -> None:
        for subscriber in subscribers:
            if isinstance(subscriber, Actor):
                self._all.insert(len(self.actors), subscriber)
                self.actors.append(subscriber)
            else:
                self._all.append(subscriber)

    def __iter__(self) -> Iterator[Subscriber]:
        return iter(self._all)

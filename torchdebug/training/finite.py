"""`--check-finite`: stopping a run before an update with a NaN or infinite loss or gradient."""

from torch.amp import GradScaler
from torch.optim import Optimizer

from torchdebug._torch_private.training import Backward
from torchdebug.errors.finite import FiniteCheck
from torchdebug.training.events import Actor
from torchdebug.training.state.models import Models, parameters_of


class StopIfNotFinite(Actor):
    def __init__(self, models: Models) -> None:
        self._models = models
        self._check = FiniteCheck()

    def before_backward(self, backward: Backward) -> None:
        if backward.accumulates:
            self._check.add_losses(backward.losses)

    def check_backward(self, backward: Backward) -> None:
        if not self._models.has_optimizer():
            self._check.check(self._models.parameters())

    def before_scaled_step(self, scaler: GradScaler) -> None:
        self._check.check()  # Only the losses: scaled gradients may overflow harmlessly.

    def check_update(self, optimizer: Optimizer) -> None:
        # GradScaler hands a fused optimizer its verdict, and the kernel skips the step.
        if not hasattr(optimizer, "found_inf"):
            names = {id(parameter): name for name, parameter in self._models.parameters()}
            numbered = enumerate(parameters_of(optimizer))
            self._check.check((names.get(id(each), f"parameter {number}"), each) for number, each in numbered)

    def rewound(self) -> None:
        self._check.forget_losses()

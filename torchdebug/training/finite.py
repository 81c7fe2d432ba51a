"""`--check-finite`: stopping a run before an update with a NaN or infinite loss or gradient."""

import math
from collections.abc import Iterable

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from torchdebug._torch_private.training import Backward
from torchdebug._util.describe import is_tensor, stored_values
from torchdebug._util.text import listed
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


class FiniteCheck:
    """Checks that losses and gradients are finite. Of its methods only `check` waits for the device."""

    def __init__(self) -> None:
        self._largest_loss: dict[torch.device, torch.Tensor] = {}

    def add_losses(self, losses: Iterable[object]) -> None:
        """Note the losses of one backward. Only their largest magnitude is kept, and no graph."""
        for loss in losses:
            if is_tensor(loss) and _has_values(loss):
                earlier = self._largest_loss.get(loss.device)
                self._largest_loss[loss.device] = _largest([loss] if earlier is None else [loss, earlier])

    def forget_losses(self) -> None:
        """Drop the losses noted so far, before a step is run again."""
        self._largest_loss = {}

    def check(self, parameters: Iterable[tuple[str, torch.Tensor]] = ()) -> None:
        """Raise `FloatingPointError` if a gradient, or a loss since the last check, is not finite."""
        losses = list(self._largest_loss.values())
        self._largest_loss = {}
        found = ((name, stored_values(each.grad)) for name, each in parameters if each.grad is not None)
        gradients = {name: gradient for name, gradient in found if _has_values(gradient)}
        if math.isfinite(_read_largest([*losses, *gradients.values()])):
            return
        loss = _read_largest(losses)
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is {_word([loss])}; stopped before the update")
        values = {name: _read_largest([gradient]) for name, gradient in gradients.items()}
        bad = {name: value for name, value in values.items() if not math.isfinite(value)}
        names = listed(list(bad))
        subject = f"the gradient of {names} is" if len(bad) == 1 else f"the gradients of {names} are"
        though = ", though the loss is finite" if losses else ""
        raise FloatingPointError(f"{subject} {_word(bad.values())}{though}; stopped before the update")


def _has_values(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and not tensor.is_meta


def _largest(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return the greatest magnitude. Unlike a sum it cannot overflow, and a NaN survives it."""
    with torch.no_grad():
        return torch.nn.utils.get_total_norm([tensor.detach() for tensor in tensors], math.inf)


def _read_largest(tensors: list[torch.Tensor]) -> float:
    # Copies between accelerators do not wait, so all of them together cost one read.
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    elsewhere = [tensor for tensor in tensors if not tensor.is_cpu]
    values = [float(_largest(group)) for group in (on_host, elsewhere) if group]
    return math.nan if any(map(math.isnan, values)) else max(values, default=0.0)


def _word(values: Iterable[float]) -> str:
    return " or ".join(sorted({"NaN" if math.isnan(value) else "infinite" for value in values}))

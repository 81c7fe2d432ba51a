"""Testing many tensors for NaNs and infinities, with one read from the device."""

import math
from collections.abc import Iterable

import torch

from torchdebug._util.describe import is_tensor, stored_values
from torchdebug._util.text import listed


class FiniteCheck:
    """Checks that losses and gradients are finite. Of its methods only `check` waits for the device."""

    def __init__(self) -> None:
        self._largest_loss: dict[torch.device, torch.Tensor] = {}

    def add_losses(self, losses: Iterable[object]) -> None:
        """Note the losses of one backward. Only their largest magnitude is kept, and no graph."""
        for loss in losses:
            if is_tensor(loss) and has_elements(loss):
                earlier = self._largest_loss.get(loss.device)
                self._largest_loss[loss.device] = largest([loss] if earlier is None else [loss, earlier])

    def forget_losses(self) -> None:
        """Drop the losses noted so far, before a step is run again."""
        self._largest_loss = {}

    def check(self, parameters: Iterable[tuple[str, torch.Tensor]] = ()) -> None:
        """Raise `FloatingPointError` if a gradient, or a loss since the last check, is not finite."""
        losses = list(self._largest_loss.values())
        self._largest_loss = {}
        found = ((name, stored_values(each.grad)) for name, each in parameters if each.grad is not None)
        gradients = {name: gradient for name, gradient in found if has_elements(gradient)}
        if math.isfinite(read_largest([*losses, *gradients.values()])):
            return
        loss = read_largest(losses)
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is {word_for([loss])}; stopped before the update")
        values = {name: read_largest([gradient]) for name, gradient in gradients.items()}
        bad = {name: value for name, value in values.items() if not math.isfinite(value)}
        names = listed(list(bad))
        subject = f"the gradient of {names} is" if len(bad) == 1 else f"the gradients of {names} are"
        though = ", though the loss is finite" if losses else ""
        raise FloatingPointError(f"{subject} {word_for(bad.values())}{though}; stopped before the update")


def has_elements(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and not tensor.is_meta


def largest(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return the greatest magnitude. Unlike a sum it cannot overflow, and a NaN survives it."""
    with torch.no_grad():
        return torch.nn.utils.get_total_norm([tensor.detach() for tensor in tensors], math.inf)


def read_largest(tensors: list[torch.Tensor]) -> float:
    """Wait for the device, and return the greatest magnitude. It is 0 if there are no tensors."""
    # Copies between accelerators do not wait, so all of them together cost one read.
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    elsewhere = [tensor for tensor in tensors if not tensor.is_cpu]
    values = [float(largest(group)) for group in (on_host, elsewhere) if group]
    return math.nan if any(map(math.isnan, values)) else max(values, default=0.0)


def is_finite(tensor: torch.Tensor) -> bool:
    return math.isfinite(read_largest([tensor]))


def word_for(values: Iterable[float]) -> str:
    return " or ".join(sorted({"NaN" if math.isnan(value) else "infinite" for value in values}))

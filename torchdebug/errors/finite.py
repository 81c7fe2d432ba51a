"""`--check-finite`: stopping before an update that a NaN or an infinity would poison."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch

from torchdebug._util.describe import is_tensor, stored_values
from torchdebug._util.text import listed


class FiniteCheck:
    """Give it each backward's losses, and call `check` before each update. Only that waits for the device."""

    def __init__(self) -> None:
        self._largest_loss: dict[torch.device, torch.Tensor] = {}

    def add_losses(self, losses: Iterable[object]) -> None:
        """Keeps one number a device, and no graph."""
        for loss in losses:
            if is_tensor(loss) and _has_values(loss):
                earlier = self._largest_loss.get(loss.device)
                self._largest_loss[loss.device] = _largest([loss] if earlier is None else [loss, earlier])

    def forget_losses(self) -> None:
        """Call it before a retry."""
        self._largest_loss = {}

    def check(self, parameters: Iterable[tuple[str, torch.Tensor]] = ()) -> None:
        """Raise `FloatingPointError` if a gradient, or a loss since the last check, is not finite."""
        losses = list(self._largest_loss.values())
        self._largest_loss = {}
        found = ((name, stored_values(each.grad)) for name, each in parameters if each.grad is not None)
        gradients = {name: gradient for name, gradient in found if _has_values(gradient)}
        if math.isfinite(_read_largest([*losses, *gradients.values()])):
            return
        if not math.isfinite(loss := _read_largest(losses)):
            raise FloatingPointError(f"the loss is {_word([loss])}; stopped before the update")
        values = {name: _read_largest([gradient]) for name, gradient in gradients.items()}
        bad = {name: value for name, value in values.items() if not math.isfinite(value)}
        subject = "gradient of {} is" if len(bad) == 1 else "gradients of {} are"
        raise FloatingPointError(
            f"the {subject.format(listed(list(bad)))} {_word(bad.values())}"
            f"{', though the loss is finite' * bool(losses)}; stopped before the update"
        )


def _has_values(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and not tensor.is_meta


def _largest(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The greatest magnitude on one device. Unlike a sum it cannot overflow, and a NaN survives it."""
    with torch.no_grad():
        return torch.nn.utils.get_total_norm([tensor.detach() for tensor in tensors], math.inf)


def _read_largest(tensors: list[torch.Tensor]) -> float:
    by_device = defaultdict(list)
    for tensor in tensors:
        by_device[tensor.device].append(tensor)
    results = [_largest(group) for group in by_device.values()]
    on_host = [result for result in results if result.is_cpu]
    # Copies between accelerators do not wait, so all of them together cost one read.
    elsewhere = [result for result in results if not result.is_cpu]
    values = [float(_largest(group)) for group in (on_host, elsewhere) if group]
    return math.nan if any(map(math.isnan, values)) else max(values, default=0.0)


def _word(values: Iterable[float]) -> str:
    return " or ".join(sorted({"NaN" if math.isnan(value) else "infinite" for value in values}))

"""Answers an impossible `--limit` with the least that would work."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from torchdebug._util.sizes import format_size
from torchdebug.training.recovery.optimizer import memory
from torchdebug.training.recovery.rerun.execution import UnitExecution
from torchdebug.training.state.models import Models, parameters_of

# For rounding, and on a GPU for the gaps between blocks.
_CPU_MARGIN = 1.02
_DEVICE_MARGIN = 1.15


def fixed_needs(models: Models, device: torch.device) -> int:
    """Return the bytes that no retry can lower: weights, their gradients, and optimizer state."""
    optimizers = models.optimizers()
    trained = {id(each): each for optimizer in optimizers for each in parameters_of(optimizer)}
    weights = {id(each): each for _, each in models.parameters()} | trained
    state = [
        item for optimizer in optimizers for entry in optimizer.state.values() for item in entry.values()
    ]
    tensors = [*weights.values(), *(each for each in trained.values() if each.requires_grad), *state]
    held = sum(
        each.numel() * each.itemsize for each in tensors if isinstance(each, Tensor) and each.device == device
    )
    return held + _state_to_come(models, device)


class MinLimitProbe:
    """Runs the failed unit through backward once more with the limit lifted, and then takes that back."""

    def __init__(self, execution: UnitExecution, give_up: Callable[[], NoReturn]) -> None:
        self._execution = execution
        self._monitor = execution.state.monitor
        self._give_up = give_up
        self._pinned = 0

    @staticmethod
    def is_wanted(execution: UnitExecution, error: BaseException) -> bool:
        state = execution.state
        is_asked = state.options.checkpoint == "fit" and state.monitor.limit is not None and execution.is_step
        return (
            is_asked
            and execution.retries > 0
            and execution.ranks.rank is None
            and state.monitor.is_device_usable()
            and execution.why_not_restorable(error) is None
        )

    def start(self) -> None:
        execution = self._execution
        execution.rewind()
        execution.checkpointing.mode = "all"
        self._monitor.lift_limit()
        # The failed attempt's frames stay for a post-mortem, and what they hold is not the step's.
        self._pinned = max(0, self._monitor.allocated() - execution.start_allocated)
        execution.start_split()

    def after_backward(self) -> None:
        state = self._execution.state
        device = self._monitor.meter.device
        reading = self._monitor.meter.read()
        known = filter(memory.is_known, state.models.optimizers())
        update = max((sum(memory.temporaries(each, device, one_at_a_time=True)) for each in known), default=0)
        gradients = sum(
            each.grad.numel() * each.itemsize
            for _, each in state.models.parameters()
            if each.grad is not None
        )
        # A later step also holds the optimizer's state, and this step's outputs until it replaces them.
        outputs = max(0, reading.allocated - self._pinned - self._execution.start_allocated - gradients)
        peak = max(reading.peak + outputs, reading.allocated + update) - self._pinned
        margin = _CPU_MARGIN if device.type == "cpu" else _DEVICE_MARGIN
        least = format_size(int((peak + _state_to_come(state.models, device)) * margin)).replace(" ", "")
        state.log.note(f"The least that would work is about --limit {least}.", in_error=True)
        self._execution.restart(self.finish)

    def finish(self) -> NoReturn:
        if self._execution.why_not_restorable() is None:
            self._execution.rewind()
        self._monitor.impose_limit()
        self._give_up()


def _state_to_come(models: Models, device: torch.device) -> int:
    return sum(sum(memory.state_to_come(each, device, with_gradient=False)) for each in models.optimizers())

"""Answering an impossible `--limit` with the least that would work."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from torch import Tensor

from torchdebug._sizes import format_size
from torchdebug.training import appetite

if TYPE_CHECKING:
    from torchdebug.training.turn import Turn

# For rounding, and on a GPU for the gaps between blocks.
_CPU_MARGIN, _DEVICE_MARGIN = 1.02, 1.15


def fixed_needs(turn: "Turn") -> int:
    """The bytes that no remedy can lower: weights, their gradients, and optimizer state."""
    run, device = turn.run, turn.run.monitor.meter.device
    optimizers = run.optimizers()
    trained = {id(each): each for optimizer in optimizers for each in appetite.parameters_of(optimizer)}
    weights = {id(each): each for _, each in run.models.parameters()} | trained
    state = [
        item for optimizer in optimizers for entry in optimizer.state.values() for item in entry.values()
    ]
    tensors = [*weights.values(), *(each for each in trained.values() if each.requires_grad), *state]
    held = sum(
        each.numel() * each.itemsize for each in tensors if isinstance(each, Tensor) and each.device == device
    )
    return held + _state_to_come(turn)


class LeastLimit:
    """Runs the failed unit through backward once more with the limit lifted, and then takes that back."""

    def __init__(self, turn: "Turn", give_up: Callable[[], NoReturn]) -> None:
        self._turn, self._give_up = turn, give_up
        self._pinned = 0

    @staticmethod
    def is_wanted(turn: "Turn", error: BaseException) -> bool:
        run = turn.run
        is_asked = run.options.checkpoint == "fit" and run.monitor.limit is not None and turn.is_unit
        return (
            is_asked
            and run.ranks.rank is None
            and run.monitor.is_device_usable()
            and turn.obstacle(error) is None
        )

    def start(self) -> None:
        turn, monitor = self._turn, self._turn.run.monitor
        turn.rewind()
        turn.run.scopes.mode = "all"
        monitor.lift_limit()
        # The failed attempt's frames stay for a post-mortem, and what they hold is not the step's.
        self._pinned = max(0, monitor.allocated() - turn.start_allocated)
        turn.start_split()

    def after_backward(self) -> None:
        run, device = self._turn.run, self._turn.run.monitor.meter.device
        reading = run.monitor.meter.read()
        known = filter(appetite.is_known, run.optimizers())
        update = max(
            (sum(appetite.temporaries(each, device, one_at_a_time=True)) for each in known), default=0
        )
        gradients = sum(
            each.grad.numel() * each.itemsize for _, each in run.models.parameters() if each.grad is not None
        )
        # A later step also holds the optimizer's state, and this step's outputs until it replaces them.
        outputs = max(0, reading.allocated - self._pinned - self._turn.start_allocated - gradients)
        least = (
            max(reading.peak + outputs, reading.allocated + update)
            - self._pinned
            + _state_to_come(self._turn)
        )
        least = int(least * (_CPU_MARGIN if device.type == "cpu" else _DEVICE_MARGIN))
        run.record.note(
            f"The least that would work is about --limit {format_size(least).replace(' ', '')}.",
            in_error=True,
        )
        self._turn.cut_short(self.finish)

    def finish(self) -> NoReturn:
        if self._turn.obstacle() is None:
            self._turn.rewind()
        self._turn.run.monitor.impose_limit()
        self._give_up()


def _state_to_come(turn: "Turn") -> int:
    device = turn.run.monitor.meter.device
    return sum(
        sum(appetite.state_to_come(each, device, with_gradient=False)) for each in turn.run.optimizers()
    )

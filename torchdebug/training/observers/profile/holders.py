"""Finds out which of the user's variables were in the way when a run was short of memory."""

import sys
import traceback

from torchdebug.memory.shortage import LargeHolder, large_holders
from torchdebug.training.state import RunState


class HolderSurvey:
    """A survey reads live graphs, so it waits for a quiet moment: between steps, or evaluation's batches."""

    def __init__(self, state: RunState) -> None:
        self.largest: list[LargeHolder] = []
        """Apart from the weights, gradients and optimizer state that are trained."""
        self.is_due = False
        self._state = state

    def take_if_due(self) -> None:
        """Take a survey if memory has run out since the last, and keep the one that found more."""
        if self.is_due:
            earlier = self.largest
            self.take()
            self.largest = max(self.largest, earlier, key=lambda found: sum(each.nbytes for each in found))

    def take(self, error: BaseException | None = None) -> None:
        """The frames of `error` are searched too."""
        self.is_due = False
        state = self._state
        running = traceback.walk_stack(sys._getframe(1))
        failed = traceback.walk_tb(None if error is None else error.__traceback__)
        self.largest = large_holders(
            state.namespace,
            [frame for frame, _ in (*running, *failed)],
            state.monitor.meter.name,
            total=state.monitor.peak,
            trained=[tensor for tensors in state.models.tensors() for tensor in tensors],
        )

"""Estimates, from the steps that have been profiled, the largest batch that would fit."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from torchdebug.reports.timeline import LOGITS
from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.observers.profile.stretch import ProfiledStep, Stretch
from torchdebug.training.state import RunState
from torchdebug.training.watch.loaders import LoaderPasses

# The shares that a batch may fill. A GPU loses the rest to gaps, and nothing stops a CPU that has no limit.
_OF_GPU = 0.87
_OF_LIMIT = 0.97
_OF_HOST = 0.6
# Torch's cross-entropy holds the logits three times. By chunks it holds them once, and a quarter more.
_SPARED_BY_CHUNKS = 1.75


class BatchEstimate:
    def __init__(self, state: RunState, checkpointing: Checkpointing, loaders: LoaderPasses) -> None:
        self._state = state
        self._checkpointing = checkpointing
        self._loaders = loaders
        self._batches: tuple[int, float] | None = None
        """The rows of the batch that was measured, and of the largest that would fit."""
        self._knows_batch = True
        self._is_batch_first = True
        self._usable = 0.0
        self._fixed = 0

    def note_model(self, model: nn.Module) -> None:
        self._is_batch_first &= all(vars(each).get("batch_first", True) for each in model.modules())

    def note_step(self, step: ProfiledStep, budget: int) -> None:
        size = self._loaders.batch_size
        is_loaders = size and (step.rows > size or any(size in shape for shape in step.shapes))
        if not (batch := size if is_loaders else step.rows):
            return
        self._knows_batch, largest = bool(size) or self._is_batch_first, batch * self._scale(step, budget)
        if self._batches is None:
            self._batches = batch, largest
            return
        before, earlier = self._batches
        if step.number <= 2:  # Step 1 had no optimizer state.
            self._batches = max(batch, before), largest
        # A later step that recomputed less, as it had room, says nothing about a larger batch.
        elif self._checkpointing.mode != "fit" and self._checkpointing.spared_by_scopes:
            self._batches = max(batch, before), min(largest, earlier) if batch <= before else largest

    def report_fields(self, evaluation_peak: int) -> dict[str, Any]:
        """`evaluation_peak` is 0 unless evaluation has the same batch size as training."""
        if self._batches is None:
            return {}
        batch, largest = self._batches
        largest = min(largest, batch * self._unprofiled_scale(evaluation_peak))
        if self._checkpointing.mode == "fit":  # It filled the room on purpose, and nothing had to move.
            largest = max(largest, batch)
        if not self._knows_batch:
            return {"batch_scale": largest / batch}
        return {"batch": batch, "largest_batch": math.floor(largest) if largest >= 1 else None}

    def _scale(self, step: ProfiledStep, budget: int) -> float:
        assert step.forward is not None
        is_gpu = self._state.monitor.meter.name != "cpu"
        self._usable = budget * (_OF_GPU if is_gpu else _OF_LIMIT if self._state.monitor.limit else _OF_HOST)
        self._fixed = int((step.forward.total - step.forward.scaling).min())
        whole = step.whole_logits * (self._checkpointing.mode != "off")
        within = partial(_largest_scale, step.stretches, rows=step.rows, whole_logits=whole)
        scale = min(within(self._usable), self._unprofiled_scale(step.unprofiled_peak))
        # A small tensor that settles in the largest one's segment makes the next step ask for another.
        return min(scale, within(budget, gap=step.forward.largest_scaling_block)) if is_gpu else scale

    def _unprofiled_scale(self, peak: int) -> float:
        """All that such a peak adds to the memory at rest is taken to grow with the batch."""
        return (self._usable - self._fixed) / (peak - self._fixed) if peak > self._fixed else math.inf


def _largest_scale(
    stretches: Sequence[Stretch], budget: float, *, rows: int, whole_logits: int, gap: int = 0
) -> float:
    """Return by how much a batch of `rows` could be multiplied within `budget`.

    `whole_logits` is the size of logits whose loss would go by chunks in a larger batch, and `gap` that
    of an unusable gap which grows with the batch.
    """
    scales = []
    for each in stretches:
        logits = each.levels[LOGITS]
        spared = np.maximum(logits - max(whole_logits, logits.max() - _SPARED_BY_CHUNKS * whole_logits), 0)
        # A contrastive loss compares each example, or each of its two views, with every other.
        squared = each.level_of(
            block for block in each.blocks if block.side and block.side in (rows, 2 * rows)
        )
        linear = np.maximum(each.scaling - squared - spared * bool(whole_logits), 1.0)
        linear += gap * (each.landmarks is not None)
        room = np.maximum(budget - each.total + each.scaling, 0)
        scales.append(float((2 * room / (linear + np.sqrt(linear**2 + 4 * room * squared))).min()))
    return min(scales)

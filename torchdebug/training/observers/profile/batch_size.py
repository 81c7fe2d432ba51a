"""Estimates, from the steps that have been profiled, the largest batch that would fit."""

import math
from typing import Any

import numpy as np
from torch import nn

from torchdebug.reports.timeline import LOGITS
from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.observers.profile.stretch import ProfiledStep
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
        self._batch = 0
        """The size of the batch that was measured, or 0 before any was."""
        self._largest = 0.0
        self._knows_batch = True
        self._is_batch_first = True
        self._usable = 0.0
        self._fixed = 0
        """The bytes that do not grow with the batch."""

    def note_model(self, model: nn.Module) -> None:
        self._is_batch_first &= all(vars(each).get("batch_first", True) for each in model.modules())

    def note_step(self, step: ProfiledStep, budget: int) -> None:
        size = self._loaders.batch_size
        batch = step.rows
        if size and (step.rows > size or any(size in shape for shape in step.shapes)):
            batch = size  # The input is the DataLoader's batch, perhaps flattened or transposed.
        if not batch:
            return
        self._knows_batch = bool(size) or self._is_batch_first
        largest = batch * self._scale(step, budget)
        # Step 2 replaces the estimate of step 1, which had no optimizer state.
        if self._batch and step.number > 2:
            if self._checkpointing.mode == "fit" or not self._checkpointing.spared_by_scopes:
                return  # A step that recomputed less, as it had room, says nothing about a larger batch.
            if batch <= self._batch:
                largest = min(largest, self._largest)
        self._batch = max(self._batch, batch)
        self._largest = largest

    def report_fields(self, evaluation_peak: int) -> dict[str, Any]:
        """`evaluation_peak` is 0 unless evaluation has the same batch size as training."""
        batch = self._batch
        if not batch:
            return {}
        largest = min(self._largest, batch * self._unprofiled_scale(evaluation_peak))
        if self._checkpointing.mode == "fit":  # It filled the room on purpose, and nothing had to move.
            largest = max(largest, batch)
        if not self._knows_batch:
            return {"batch_scale": largest / batch}
        return {"batch": batch, "largest_batch": math.floor(largest) if largest >= 1 else None}

    def _scale(self, step: ProfiledStep, budget: int) -> float:
        """Return by how much the step's batch could be multiplied."""
        assert step.forward is not None
        is_gpu = self._state.monitor.meter.name != "cpu"
        of_cpu = _OF_LIMIT if self._state.monitor.limit else _OF_HOST
        self._usable = budget * (_OF_GPU if is_gpu else of_cpu)
        self._fixed = int((step.forward.total - step.forward.scaling).min())
        logits = 0 if self._checkpointing.mode == "off" else step.whole_logits
        scale = min(_largest_scale(step, self._usable, logits), self._unprofiled_scale(step.unprofiled_peak))
        if is_gpu:  # A small tensor that settles in the largest one's segment costs another segment.
            scale = min(scale, _largest_scale(step, budget, logits, gap=step.forward.largest_scaling_block))
        return scale

    def _unprofiled_scale(self, peak: int) -> float:
        """Return the scale that a peak allows, assuming that all but the fixed bytes grow with the batch."""
        return (self._usable - self._fixed) / (peak - self._fixed) if peak > self._fixed else math.inf


def _largest_scale(step: ProfiledStep, budget: float, whole_logits: int, gap: int = 0) -> float:
    """Return by how much the step's batch could be multiplied within `budget`.

    `whole_logits` is the size of logits whose loss would go by chunks in a larger batch, and `gap` that
    of an unusable gap which grows with the batch.
    """
    scales = []
    for each in step.stretches:
        # A contrastive loss compares each example, or each of its two views, with every other.
        sides = {step.rows, 2 * step.rows} - {0}
        squared = each.level_of(block for block in each.blocks if block.side in sides)
        linear = each.scaling - squared
        if whole_logits:
            logits = each.levels[LOGITS]
            by_chunks = max(whole_logits, logits.max() - _SPARED_BY_CHUNKS * whole_logits)
            linear = linear - np.maximum(logits - by_chunks, 0)
        linear = np.maximum(linear, 1.0)
        if each is step.forward:
            linear += gap
        room = np.maximum(budget - each.total + each.scaling, 0)
        # Solve `squared * scale**2 + linear * scale = room` at each time, in a form that allows squared = 0.
        scales.append(float((2 * room / (linear + np.sqrt(linear**2 + 4 * room * squared))).min()))
    return min(scales)

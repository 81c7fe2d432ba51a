"""Estimates, from the steps that have been profiled, the largest batch that would fit."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from torchdebug.logits.loss import MOST_WORKSPACE, WORKSPACE_SHARE
from torchdebug.logits.patches import LogitsSize
from torchdebug.reports.timeline import LOGITS
from torchdebug.training.checkpointing import Checkpointing
from torchdebug.training.observers.profile.allocations import Tag
from torchdebug.training.observers.profile.stretch import Levels, ProfiledStep, Stretch
from torchdebug.training.state import RunState
from torchdebug.training.watch.loaders import LoaderPasses

# The shares that a batch may fill. A GPU loses the rest to gaps, and nothing stops a CPU that has no limit.
_OF_GPU = 0.87
_OF_LIMIT = 0.97
_OF_HOST = 0.6
# If the batch may be this many times the estimate, the estimate is called a lower bound.
_UNCERTAIN = 1.25


class _Growth(NamedTuple):
    """The bytes at each time of a stretch whose batch is multiplied by `scale`."""

    fixed: Levels
    linear: Levels
    squared: Levels

    def largest_scale(self, budget: float) -> float:
        """Solve `fixed + linear * scale + squared * scale**2 = budget`, in a form that allows squared = 0."""
        linear = np.maximum(self.linear, 1.0)
        room = np.maximum(budget - self.fixed, 0.0)
        return float((2 * room / (linear + np.sqrt(linear**2 + 4 * room * self.squared))).min())


class BatchEstimate:
    def __init__(self, state: RunState, checkpointing: Checkpointing, loaders: LoaderPasses) -> None:
        self._state = state
        self._checkpointing = checkpointing
        self._loaders = loaders
        self._batch = 0
        """The size of the batch that was measured, or 0 before any was."""
        self._largest = 0.0
        self._is_lower_bound = False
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
        safe, hopeful = self._scales(step, budget)
        largest = batch * safe
        # Step 2 replaces the estimate of step 1, which had no optimizer state.
        if self._batch and step.number > 2:
            if self._checkpointing.mode == "fit" or not self._checkpointing.spared_by_scopes:
                return  # A step that recomputed less, as it had room, says nothing about a larger batch.
            if batch <= self._batch:
                largest = min(largest, self._largest)
        self._batch = max(self._batch, batch)
        self._largest = largest
        self._is_lower_bound = hopeful > _UNCERTAIN * safe

    def report_fields(self, evaluation_peak: int) -> dict[str, Any]:
        """`evaluation_peak` is 0 unless evaluation has the same batch size as training."""
        batch = self._batch
        if not batch:
            return {}
        largest = min(self._largest, batch * self._unprofiled_scale(evaluation_peak))
        fields: dict[str, Any] = {"is_batch_lower_bound": self._is_lower_bound}
        if self._checkpointing.mode == "fit":  # It filled the room on purpose, and nothing had to move.
            largest = max(largest, batch)
            fields["is_batch_lower_bound"] = True
        if not self._knows_batch:
            return fields | {"batch_scale": largest / batch}
        return fields | {"batch": batch, "largest_batch": math.floor(largest) if largest >= 1 else None}

    def _scales(self, step: ProfiledStep, budget: int) -> tuple[float, float]:
        """Return by how much the step's batch could be multiplied: safely, and if all goes well."""
        forward = step.forward
        assert forward is not None
        is_gpu = self._state.monitor.meter.name != "cpu"
        of_cpu = _OF_LIMIT if self._state.monitor.limit else _OF_HOST
        self._usable = budget * (_OF_GPU if is_gpu else of_cpu)
        self._fixed = int((forward.total - forward.scaling).min())
        logits = None if self._checkpointing.mode == "off" else step.logits
        otherwise = self._unprofiled_scale(step.unprofiled_peak)
        if step.update is not None:
            otherwise = min(otherwise, _growth_of(step.update, step.rows).largest_scale(self._usable))
        growth = _growth_of(forward, step.rows)
        safe = _largest_scale(growth, forward, logits, self._usable)
        hopeful = safe
        if forward.has_chunked_head:  # One step does not show whether its pieces grow with the batch.
            pieces = forward.level_of(forward.logits)
            bounded = growth._replace(fixed=growth.fixed + pieces, linear=growth.linear - pieces)
            hopeful = bounded.largest_scale(self._usable)
        if is_gpu:  # A small tensor that settles in the largest one's segment costs another segment.
            with_gap = growth._replace(linear=growth.linear + _gap(forward, logits))
            safe = min(safe, _largest_scale(with_gap, forward, logits, budget))
        return min(safe, otherwise), min(hopeful, otherwise)

    def _unprofiled_scale(self, peak: int) -> float:
        """Return the scale that a peak allows, assuming that all but the fixed bytes grow with the batch."""
        return (self._usable - self._fixed) / (peak - self._fixed) if peak > self._fixed else math.inf


def _growth_of(stretch: Stretch, rows: int) -> _Growth:
    # A contrastive loss compares each example, or each of its two views, with every other.
    sides = {rows, 2 * rows} - {0}
    squared = stretch.level_of(block for block in stretch.blocks if block.side in sides)
    return _Growth(stretch.total - stretch.scaling, stretch.scaling - squared, squared)


def _gap(stretch: Stretch, logits: LogitsSize | None) -> Levels:
    """Return the bytes of the largest tensor that grows with the batch, at the times when it is alive.

    At other times, smaller tensors can use the segment that it has left.
    """
    blocks = [*stretch.activations, *stretch.tagged(Tag.INPUT), *stretch.logits]
    sizes = {block: block.nbytes for block in blocks}
    if logits is not None and not logits.is_chunked:
        sizes |= {block: min(block.nbytes, logits.stored) for block in stretch.logits}
    largest = max(sizes.values(), default=0)
    return np.minimum(stretch.level_of(block for block in blocks if sizes[block] == largest), largest)


def _largest_scale(growth: _Growth, stretch: Stretch, logits: LogitsSize | None, budget: float) -> float:
    """Return the scale that fits `budget`. If `logits` is given, the loss goes by chunks at that scale."""
    if logits is None:
        return growth.largest_scale(budget)
    level = stretch.levels[LOGITS]
    if logits.is_chunked:
        linear = growth.linear - stretch.chunks(logits)
    else:
        linear = growth.linear - np.maximum(level - _held_if_chunked(stretch, logits), 0)
    in_loss = np.zeros_like(level)
    in_loss[slice(*stretch.phases.get("loss", (0, stretch.length)))] = 1
    # The chunks grow with the logits up to a bound, so the lesser of the two holds.
    growing = growth._replace(linear=linear + in_loss * int(WORKSPACE_SHARE * logits.whole))
    bounded = growth._replace(linear=linear, fixed=growth.fixed + in_loss * MOST_WORKSPACE)
    return max(growing.largest_scale(budget), bounded.largest_scale(budget))


def _held_if_chunked(stretch: Stretch, logits: LogitsSize) -> int:
    """Return the most bytes of logits that this step would have held, had its loss gone by chunks."""
    times = stretch.backward_of_loss()
    # The gradient cannot be written over logits that the user's code still holds.
    is_held = any(
        each.nbytes >= logits.stored and each.born < times.start and each.died > times.stop
        for each in stretch.logits
    )
    # Logits that were shifted or cropped on their way to the loss are there twice, for a moment.
    sizes = {each.nbytes for each in stretch.logits} - {logits.whole, logits.stored}
    before_cropping = max(sizes, default=0)
    return logits.stored + max(logits.stored if is_held else 0, before_cropping)

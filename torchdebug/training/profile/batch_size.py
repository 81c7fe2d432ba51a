"""Estimates, from a step that has been profiled, how much larger its batch could be."""

from collections.abc import Sequence

import numpy as np

from torchdebug.reports.timeline import LOGITS
from torchdebug.training.profile.stretch import Stretch

# The shares that a batch may fill. A GPU loses the rest to gaps, and nothing stops a CPU that has no limit.
OF_GPU, OF_LIMIT, OF_HOST = 0.87, 0.97, 0.6
# Torch's cross-entropy holds the logits three times. By chunks it holds them once, and a quarter more.
_SPARED_BY_CHUNKS = 1.75


def largest_scale(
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

"""What would lower the peak of a step that has been profiled, and the largest batch that would fit."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from torchdebug.reports.timeline import ACTIVATIONS, LOGITS, STATE, WEIGHTS, Advice
from torchdebug.training.profile.stretch import CACHE, OLD_GRADIENT, OLD_OUTPUT, OUTPUT, Levels, Stretch

_LEAST_SHARE = 0.02
# Torch's cross-entropy holds the logits three times. By chunks it holds them once, and a quarter more.
_SPARED_BY_CHUNKS = 1.75


def advice_for(stretches: Sequence[Stretch], *, is_checkpointed: bool, knows_batch: bool) -> Iterator[Advice]:
    """Yield each change that would lower the peak of these stretches, which are one step's."""
    changes: dict[str, Callable[[Stretch], Levels]] = {
        "pass `use_cache=False`, as training needs no key-value cache": _cache,
        "keep only the loss, and not the model's other outputs": _kept_outputs,
        "call `zero_grad()` before forward, and not after it": _stale_gradients,
        "run forward under `torch.autocast`, if half precision will do": _half_precision,
        "use a leaner optimizer, such as 8-bit Adam or Adafactor": _optimizer_state,
    }
    if not is_checkpointed:
        changes["turn checkpointing on, with --checkpoint all"] = lambda each: each.levels[ACTIVATIONS] // 2
    if not knows_batch:
        changes["halve the batch"] = lambda each: each.scaling // 2
    peak = max(each.peak for each in stretches)
    for action, freed in changes.items():
        gain = peak - max(int((each.total - freed(each)).max()) for each in stretches)
        if gain > _LEAST_SHARE * peak:
            yield Advice(action, gain)


def largest_scale(stretches: Sequence[Stretch], budget: float, whole_logits: int, gap: int = 0) -> float:
    """Return by how much the batch could be multiplied within `budget`.

    `whole_logits` is the size of logits whose loss would go by chunks in a larger batch, and `gap` that
    of an unusable gap which grows with the batch.
    """
    scales = []
    for each in stretches:
        logits = each.levels[LOGITS]
        spared = np.maximum(logits - max(whole_logits, logits.max() - _SPARED_BY_CHUNKS * whole_logits), 0)
        scaling = np.maximum(each.scaling - spared * bool(whole_logits), 1) + gap * (
            each.landmarks is not None
        )
        scales.append(float(((budget - each.total + each.scaling) / scaling).min()))
    return min(scales)


def _tagged(stretch: Stretch, tag: str) -> Levels:
    return stretch.level_of(block for block in stretch.blocks if block.tag == tag)


def _cache(stretch: Stretch) -> Levels:
    return _tagged(stretch, CACHE)


def _kept_outputs(stretch: Stretch) -> Levels:
    """Those of the last step, and those of this one that outlive their part in backward."""
    kept = stretch.level_of(
        each for each in stretch.blocks if each.tag == OUTPUT and each.died >= stretch.length
    )
    kept[: (stretch.landmarks and stretch.landmarks.backward) or stretch.length] = 0
    return kept + _tagged(stretch, OLD_OUTPUT)


def _stale_gradients(stretch: Stretch) -> Levels:
    start = stretch.landmarks and stretch.landmarks.backward
    return stretch.level_of(
        each for each in stretch.blocks if each.tag == OLD_GRADIENT and each.died <= (start or -1)
    )


def _half_precision(stretch: Stretch) -> Levels:
    """Autocast halves most activations, and adds a half-size copy of the weights."""
    wide = [block for block in stretch.activations if block.is_float32]
    is_wide = sum(each.nbytes for each in wide) > 0.8 * sum(each.nbytes for each in stretch.activations)
    return (
        (stretch.level_of(wide) - stretch.levels[WEIGHTS]) // 2 * (is_wide and stretch.landmarks is not None)
    )


def _optimizer_state(stretch: Stretch) -> Levels:
    """8 bits keep a quarter of it. An optimizer with one value for each weight is lean already."""
    state = stretch.levels[STATE]
    return state * 3 // 4 * int(state.max() > 1.5 * stretch.trained)

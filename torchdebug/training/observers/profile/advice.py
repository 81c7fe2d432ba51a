"""What would lower the peak of a step that has been profiled."""

from collections.abc import Callable, Iterator, Sequence

from torchdebug.reports.timeline import ACTIVATIONS, STATE, WEIGHTS, Advice
from torchdebug.training.observers.profile.stretch import (
    CACHE,
    OLD_GRADIENT,
    OLD_OUTPUT,
    OUTPUT,
    Levels,
    Stretch,
)

_LEAST_SHARE = 0.02


def advice_for(
    stretches: Sequence[Stretch], *, is_checkpointed: bool, wanted: int | None
) -> Iterator[Advice]:
    """Yield each change that would lower the peak of these stretches, which are one step's.

    If the step failed, `wanted` is what it asked for last.
    """
    changes: dict[str, Callable[[Stretch], Levels]] = {
        "pass `use_cache=False`, as training needs no key-value cache": _cache,
        "keep only the loss, and not the model's other outputs": _kept_outputs,
        "call `zero_grad()` before forward, and not after it": _stale_gradients,
        "run forward under `torch.autocast`, if half precision will do": _half_precision,
        "use a leaner optimizer, such as 8-bit Adam or Adafactor": _optimizer_state,
    }
    if not is_checkpointed:
        changes["turn checkpointing on, with --checkpoint all"] = lambda each: each.levels[ACTIVATIONS] // 2
    if wanted is not None and stretches[-1].landmarks is not None:
        yield Advice("halve the batch", (int(stretches[-1].scaling[-1]) + wanted) // 2)
    peak = max(each.peak for each in stretches)
    for action, freed in changes.items():
        gain = peak - max(int((each.total - freed(each)).max()) for each in stretches)
        if gain > _LEAST_SHARE * peak:
            yield Advice(action, gain)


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

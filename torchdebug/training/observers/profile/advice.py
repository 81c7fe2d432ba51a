"""What would lower the peak of a step that has been profiled."""

from collections.abc import Callable, Iterator

from torchdebug.reports.timeline import ACTIVATIONS, STATE, WEIGHTS, Advice
from torchdebug.training.observers.profile.allocations import Tag
from torchdebug.training.observers.profile.stretch import Levels, ProfiledStep, Stretch

# A change that saves less than this share of the peak is not worth a line.
_LEAST_SHARE = 0.02


def advice_for(step: ProfiledStep, *, is_checkpointed: bool) -> Iterator[Advice]:
    """Yield each change that would lower the step's peak, with the bytes that it would save."""
    # A step that failed has not shown whether it would have kept its own outputs.
    outputs = _kept_outputs if step.wanted is None else _old_outputs
    # Each function returns what its change would free, at each time of a stretch.
    changes: dict[str, Callable[[Stretch], Levels | int]] = {
        "pass `use_cache=False`, as training needs no key-value cache": _cache,
        "keep only the loss, and not the model's other outputs": outputs,
        "call `zero_grad()` before forward, and not after it": _stale_gradients,
        "run forward under `torch.autocast`, if half precision will do": _half_precision,
        "use a leaner optimizer, such as 8-bit Adam or Adafactor": _optimizer_state,
    }
    if not is_checkpointed:
        changes["turn checkpointing on, with --checkpoint all"] = lambda each: each.levels[ACTIVATIONS] // 2
    if step.wanted is not None and step.update is None and step.forward is not None:
        yield Advice(halving("the", step.rows), (int(step.forward.scaling[-1]) + step.wanted) // 2)
    peak = step.peak
    for action, freed in changes.items():
        gain = peak - max(int((each.total - freed(each)).max()) for each in step.stretches)
        if gain > _LEAST_SHARE * peak:
            yield Advice(action, gain)


def halving(whose: str, rows: int) -> str:
    """Return the advice to halve a batch that has this many rows, or 0 if that is not known."""
    return f"halve the size of {whose} input, as its batch is 1" if rows == 1 else f"halve {whose} batch"


def _cache(stretch: Stretch) -> Levels:
    return stretch.level_of(stretch.tagged(Tag.CACHE))


def _kept_outputs(stretch: Stretch) -> Levels:
    """Count the last step's outputs and, once backward has begun, those of this step that outlive it."""
    kept = stretch.level_of(each for each in stretch.tagged(Tag.OUTPUT) if each.died >= stretch.length)
    kept[: stretch.backward_start or stretch.length] = 0
    return kept + _old_outputs(stretch)


def _old_outputs(stretch: Stretch) -> Levels:
    return stretch.level_of(stretch.tagged(Tag.OLD_OUTPUT))


def _stale_gradients(stretch: Stretch) -> Levels | int:
    """Count the last step's gradients, if they were freed between forward and backward."""
    start = stretch.backward_start
    if not start:
        return 0
    return stretch.level_of(each for each in stretch.tagged(Tag.OLD_GRADIENT) if each.died <= start)


def _half_precision(stretch: Stretch) -> Levels | int:
    """Autocast halves most activations, and adds a half-size copy of the weights."""
    wide = [block for block in stretch.activations if block.is_float32]
    is_wide = sum(each.nbytes for each in wide) > 0.8 * sum(each.nbytes for each in stretch.activations)
    if not is_wide or stretch.landmarks is None:
        return 0
    return (stretch.level_of(wide) - stretch.levels[WEIGHTS]) // 2


def _optimizer_state(stretch: Stretch) -> Levels | int:
    """8 bits keep a quarter of the state. An optimizer with one value for each weight is lean already."""
    state = stretch.levels[STATE]
    return state * 3 // 4 if state.max() > 1.5 * stretch.trained else 0

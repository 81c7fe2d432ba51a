"""An error about a NaN or an infinity: where did it begin?"""

from collections.abc import Iterator
from itertools import islice

from torchdebug._torch_private.storages import gradient_of
from torchdebug._util.text import listed
from torchdebug.errors.bad_batch import bad_batch
from torchdebug.errors.diagnoses import in_backward
from torchdebug.errors.failure import Failure
from torchdebug.errors.trace_result import Location, NonFinite

_MOST_PARAMETERS_READ = 8


def diagnose(failure: Failure) -> Iterator[str | Location]:
    if not failure.is_about_nans:
        return
    found = failure.non_finite
    in_data = bad_batch(failure)
    if found and found.location.filename:
        yield found.location
        yield from _traced(failure, found)
        if in_data:
            yield in_data
    elif failure.backward and not in_data:
        yield from in_backward.diagnose(failure)
    elif (poisoned := list(_poisoned_parameters(failure))) or in_data:
        if in_data:
            yield in_data
        if poisoned:
            yield (
                f"The weights themselves hold NaNs ({listed(poisoned, 2)}), so an earlier update or the "
                f"initialisation went wrong. `{failure.host.trace}` finds the operation that began it."
            )
    elif found:
        yield found.location
        operation = found.location.operation.partition("Backward")[0].lower()
        near = f", in or near {found.location.layer}" if found.location.path else ""
        yield (
            f"The NaN began no later than {operation}{near}: nothing earlier in the graph holds one. "
            f"`{failure.host.trace}` gives the operation and the line that made it."
        )
    elif spoilt := list(_spoilt_gradients(failure)):
        yield (
            f"Gradients are not finite, among them that of {spoilt[-1]}. "
            f"`{failure.host.trace}` gives the operation and the line."
        )
    elif not failure.trace and (failure.with_nans or isinstance(failure.error, FloatingPointError)):
        yield f"`{failure.host.trace}` gives the operation and the line that made the first NaN or infinity."


def _traced(failure: Failure, found: NonFinite[Location]) -> Iterator[str]:
    operation = found.location.operation
    where = failure.where(found.location)
    what = "NaN" if found.is_nan else "infinite"
    if found.was_given:
        held = (
            "NaN was already in the data or"
            if found.is_nan
            else "infinity was already in a mask, the data or"
        )
        yield f"The {held} the weights: {operation} was the first to use it, {where}."
    elif found.is_mask:
        yield f"The infinity was written by {operation} {where}, and nothing masked it out afterwards."
    elif found.in_gradient:
        yield f"The first {what} gradient came from {operation}, the backward of an operation {where}."
    else:
        yield f"The first {what}{' value' * (not found.is_nan)} came from {operation} {where}."
    infinity = found.infinity
    if infinity and not (infinity.is_mask or infinity.was_given):
        made = infinity.location
        yield f"It was given an infinity made by {made.operation} {failure.where(made)}."
    elif "softmax" in operation and found.is_nan and not found.was_given:
        yield "Softmax gives NaN for a row that is -inf throughout, as when a mask hides every position."
    elif infinity:
        yield "It was given an infinity that came from a mask, the data or the weights."


def _poisoned_parameters(failure: Failure) -> Iterator[str]:
    """An update that went wrong reaches nearly all of them, so a few are enough to read."""
    for tensor in islice(failure.variables.parameters(), _MOST_PARAMETERS_READ):
        if (values := failure.values(tensor)) and values.nans:
            yield failure.variables.parameter_name(tensor) or ""


def _spoilt_gradients(failure: Failure) -> Iterator[str]:
    """Backward carries a NaN towards the first layers, so those are the ones to read."""
    for tensor in islice(failure.variables.parameters(), _MOST_PARAMETERS_READ):
        gradient = gradient_of(tensor)
        values = None if gradient is None else failure.values(gradient)
        if values and (values.nans or values.infinities):
            yield failure.variables.parameter_name(tensor) or ""

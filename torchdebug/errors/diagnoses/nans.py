"""An error about a NaN or an infinity: where did it begin?"""

from collections.abc import Iterator
from itertools import islice

from torchdebug._text import listed
from torchdebug._torch_private.module_calls import tensors_of
from torchdebug.errors.diagnoses import in_backward
from torchdebug.errors.failure import Failure
from torchdebug.errors.findings import Location, NonFinite
from torchdebug.errors.routes import in_words

_MOST_PARAMETERS_READ = 8


def diagnose(failure: Failure) -> Iterator[str | Location]:
    if not failure.is_about_nans:
        return
    found = failure.non_finite
    if found and found.location.filename:
        yield found.location
        yield from _traced(failure, found)
    elif failure.backward:
        yield from in_backward.diagnose(failure)
    elif poisoned := list(_poisoned_parameters(failure)):
        yield (
            f"The weights themselves hold NaNs ({listed(poisoned, 2)}), so an earlier update or the "
            f"initialisation went wrong. `{failure.host.trace}` finds the operation that began it."
        )
    elif found:
        yield found.location
        operation = found.location.operation.partition("Backward")[0].lower()
        near = f", in or near {in_words(found.location.path)}" if found.location.path else ""
        yield (
            f"The NaN began no later than {operation}{near}: nothing earlier in the graph holds one. "
            f"`{failure.host.trace}` gives the operation and the line that made it."
        )
    elif not failure.findings and (failure.with_nans or isinstance(failure.error, FloatingPointError)):
        yield f"`{failure.host.trace}` gives the operation and the line that made the first NaN or infinity."


def _traced(failure: Failure, found: NonFinite) -> Iterator[str]:
    operation, where = found.location.operation, failure.where(found.location)
    what = "NaN" if found.is_nan else "infinite"
    if found.was_given:
        yield f"The NaN was already in the data or the weights: {operation} was the first to use it, {where}."
    elif found.in_gradient:
        yield f"The first {what} gradient came from {operation}, the backward of an operation {where}."
    else:
        yield f"The first {what}{' value' * (not found.is_nan)} came from {operation} {where}."
    if found.infinity:
        yield f"It was given an infinity made by {found.infinity.operation} {failure.where(found.infinity)}."
    elif "softmax" in operation and found.is_nan and not found.was_given:
        yield "Softmax gives NaN for a row that is -inf throughout, as when a mask hides every position."


def _poisoned_parameters(failure: Failure) -> Iterator[str]:
    """An update that went wrong reaches nearly all of them, so a few are enough to read."""
    tensors = (tensor for *_, module in failure.variables.modules for tensor in tensors_of(module).values())
    for tensor in islice(tensors, _MOST_PARAMETERS_READ):
        if (values := failure.values(tensor)) and values.nans:
            yield failure.variables.parameter_name(tensor) or ""

"""The diagnoses, in one file for each subject.

A diagnosis takes a `Failure` and yields sentences, and a `Location` if it blames a module that the traceback
does not pass through. It yields nothing unless the evidence shows the cause: a wrong diagnosis is worse than
none. To add one, write such a function and list it here.
"""

from collections.abc import Callable, Iterator

from torchdebug.errors.diagnoses import (
    backward,
    collators,
    conversions,
    data,
    device,
    hugging_face,
    labels,
    layers,
    loading,
    lora,
    modules,
    nans,
    no_gradient,
    operation_shape,
    optimizer,
    precision,
    state_dict,
    transforms,
    wrappers,
)
from torchdebug.errors.failure import Failure
from torchdebug.errors.trace_result import Location
from torchdebug.errors.uncaught import apology


def _what_failed(failure: Failure) -> Iterator[str]:
    """Where no diagnosis knows the cause, say which layer and operation failed, and what they were given."""
    yield from layers.settings_and_input(failure)
    if failure.trace and failure.trace.refused:
        yield f"The operation that failed is {failure.trace.refused}."


# These explain errors whose tracebacks need not pass through torch.
OF_LIBRARIES = (
    collators.diagnose,
    hugging_face.old_signature,
    lora.diagnose,
    loading.lightning_arguments,
    transforms.diagnose,
)

# A report uses only the first that yields a sentence.
_DIAGNOSES: tuple[Callable[[Failure], Iterator[str | Location]], ...] = (
    device.broken,
    device.full,
    modules.recursion,
    modules.missing_attribute,
    *OF_LIBRARIES,
    loading.weights_only,
    wrappers.unused_parameters,
    wrappers.metric_left_behind,
    precision.overflow,
    precision.scaler,
    state_dict.diagnose,
    optimizer.diagnose,
    modules.misuse,
    conversions.to_numpy,
    data.dataset,
    data.unpacked_keys,
    hugging_face.diagnose,
    data.collation,
    backward.checkpoint_mismatch,
    backward.overwritten,
    backward.freed_graph,
    no_gradient.diagnose,
    nans.diagnose,
    layers.not_a_tensor,
    labels.out_of_range,
    conversions.mismatch,
    labels.changed_batch,
    labels.wrong_arguments,
    layers.small_image,
    layers.wrong_shape,
    operation_shape.diagnose,
    backward.failed_operation,
    _what_failed,
)


def diagnose(failure: Failure) -> tuple[tuple[str, ...], Location | None]:
    """Return the sentences of the first diagnosis that has any, and the location that it blames."""
    apologies = []
    for diagnosis in _DIAGNOSES:
        try:
            found = list(diagnosis(failure))
        except Exception as ours:  # A later diagnosis may still know the cause.
            apologies.append(apology(ours))
            continue
        if sentences := tuple(each for each in found if isinstance(each, str)):
            return sentences, next((each for each in found if isinstance(each, Location)), None)
    return tuple(apologies[:1]), None

"""One small unit for each kind of error.

A diagnosis takes a `Failure` and yields sentences, and a `Location` if it blames a module that the traceback
does not pass through. It yields nothing unless the evidence shows the cause: a wrong diagnosis is worse than
none. To add one, write its `diagnose` and list it here.
"""

from torchdebug.errors.diagnoses import (
    changed_batch,
    checkpoint_mismatch,
    collate,
    dataset,
    freed_graph,
    hidden_attribute,
    hugging_face,
    in_backward,
    last_resort,
    layer_shape,
    loss_arguments,
    mismatch,
    module_misuse,
    nans,
    no_gradient,
    not_a_tensor,
    operation_shape,
    optimizer,
    out_of_memory,
    out_of_range,
    overwritten,
    recursion,
    small_image,
    state_dict,
    sticky,
    to_numpy,
    unpacked_keys,
)
from torchdebug.errors.failure import Failure
from torchdebug.errors.guarded import apology
from torchdebug.errors.trace_result import Location

# The first that has something to say is the only one heard.
_DIAGNOSES = (
    sticky,
    out_of_memory,
    recursion,
    hidden_attribute,
    state_dict,
    optimizer,
    module_misuse,
    to_numpy,
    dataset,
    unpacked_keys,
    hugging_face,
    collate,
    checkpoint_mismatch,
    overwritten,
    freed_graph,
    no_gradient,
    nans,
    not_a_tensor,
    out_of_range,
    mismatch,
    changed_batch,
    loss_arguments,
    small_image,
    layer_shape,
    operation_shape,
    in_backward,
    last_resort,
)


def diagnose(failure: Failure) -> tuple[tuple[str, ...], Location | None]:
    """Return the sentences of the first diagnosis that has any, and the location that it blames."""
    apologies = []
    for diagnosis in _DIAGNOSES:
        try:
            found = list(diagnosis.diagnose(failure))
        except Exception as ours:  # A later diagnosis may still know the cause.
            apologies.append(apology(ours))
            continue
        if sentences := tuple(each for each in found if isinstance(each, str)):
            return sentences, next((each for each in found if isinstance(each, Location)), None)
    return tuple(apologies[:1]), None

"""One small unit for each kind of error.

A diagnosis takes a `Failure` and yields sentences, and a `Location` if it blames a module that the traceback
does not pass through. It yields nothing unless the evidence shows the cause: a wrong diagnosis is worse than
none. To add one, write its `diagnose` and list it here.
"""

from torchdebug.errors.diagnoses import (
    checkpoint_mismatch,
    collate,
    freed_graph,
    hidden_attribute,
    in_backward,
    last_resort,
    layer_shape,
    loss_arguments,
    mismatch,
    nans,
    no_gradient,
    not_a_tensor,
    operation_shape,
    out_of_memory,
    out_of_range,
    overwritten,
    recursion,
    sticky,
)
from torchdebug.errors.failure import Failure
from torchdebug.errors.findings import Location
from torchdebug.errors.guarded import apology

# The first that has something to say is the only one heard.
_DIAGNOSES = (
    sticky,
    out_of_memory,
    recursion,
    hidden_attribute,
    collate,
    checkpoint_mismatch,
    overwritten,
    freed_graph,
    no_gradient,
    nans,
    not_a_tensor,
    out_of_range,
    mismatch,
    loss_arguments,
    layer_shape,
    operation_shape,
    in_backward,
    last_resort,
)


def diagnose(failure: Failure) -> tuple[tuple[str, ...], Location | None]:
    for diagnosis in _DIAGNOSES:
        try:
            found = list(diagnosis.diagnose(failure))
        except Exception as ours:  # The rest of the report is still worth having.
            return (apology(ours),), None
        if sentences := tuple(each for each in found if isinstance(each, str)):
            return sentences, next((each for each in found if isinstance(each, Location)), None)
    return (), None

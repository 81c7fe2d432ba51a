"""One small unit for each kind of error.

A diagnosis takes a `Failure` and yields sentences. It yields none unless the evidence shows the cause: a
wrong diagnosis is worse than none. To add one, write its `diagnose` and list it here.
"""

from torchdebug.errors.diagnoses import (
    checkpoint_mismatch,
    collate,
    freed_graph,
    hidden_attribute,
    in_backward,
    layer_shape,
    loss_arguments,
    mismatch,
    nans,
    no_gradient,
    operation_shape,
    out_of_memory,
    out_of_range,
    overwritten,
    recursion,
    sticky,
)
from torchdebug.errors.failure import Failure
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
    out_of_range,
    mismatch,
    loss_arguments,
    layer_shape,
    operation_shape,
    in_backward,
)


def causes_of(failure: Failure) -> tuple[str, ...]:
    for diagnosis in _DIAGNOSES:
        try:
            if sentences := tuple(diagnosis.diagnose(failure)):
                return sentences
        except Exception as ours:  # The rest of the report is still worth having.
            return (apology(ours),)
    return ()

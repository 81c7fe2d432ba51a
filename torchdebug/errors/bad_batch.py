"""Finds NaNs and infinities that were in the data before the model saw it."""

import ast
from collections.abc import Iterator

import torch

from torchdebug._introspect.peek import peek, scope_of
from torchdebug._introspect.source import last_binding, statements_of, targets_of
from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.module_calls import is_module
from torchdebug._util.describe import describe_tensor
from torchdebug.errors.failure import Failure, shape_of
from torchdebug.errors.operands import values_in
from torchdebug.errors.variables import tensors_among

_MOST_READ = 8


def bad_batch(failure: Failure) -> str | None:
    """Return a sentence that names the tensor and the sample, if the error's NaN came with the data."""
    found = failure.non_finite
    if found and found.location.filename and not (found.infinity or found).was_given:
        return None
    for name, tensor in list(dict(_data(failure)).items())[:_MOST_READ]:
        values = failure.values(tensor)
        if values is None or not shape_of(tensor) or not (values.nans or values.infinities):
            continue
        # Data may hold NaNs that are masked out, and a mask holds infinities on purpose.
        is_first_saved = not found or found.nans in (0, values.nans)
        is_used = is_first_saved or any(tensor is each for each in failure.with_nans)
        if is_used if values.nans else "mask" not in name:
            with unobserved():
                index = (tensor.isnan() if values.nans else tensor.isinf()).nonzero()[0].tolist()
            what = "NaN" if values.nans else "an infinity"
            return (
                f"The data already holds {what}: `{name}` has one in sample {index[0]} of this batch, "
                f"at {index}. Unless you mask it out, clean the data or check how it is prepared."
            )
    return None


def _data(failure: Failure) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the variables of the loops around the failure, and what the lines above it pass to a module."""
    for frame, place in failure.users_places():
        scope = scope_of(frame)
        values = {name: scope.get(name) for loop in place.loops for name in targets_of(loop)}
        if place.scope:
            for statement in statements_of(place.scope):
                if isinstance(statement, ast.Assign) and statement.lineno <= frame.line:
                    for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
                        if is_module(peek(call.func, scope)) and not is_module(frame.receiver):
                            values |= values_in(call.args, scope)
        for name, value in values.items():
            binding = last_binding(place.scope, name, frame.line)
            sources = values_in([binding.value], scope) if isinstance(binding, ast.Assign) else {}
            if not any(map(is_module, sources.values())):
                tensors = tensors_among({name: value}).items()
                yield from (pair for pair in tensors if not describe_tensor(pair[1]).requires_grad)

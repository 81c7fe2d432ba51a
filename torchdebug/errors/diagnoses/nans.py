"""Diagnoses where a NaN or an infinity began: from a trace, or else from the graph, data and weights."""

import ast
from collections.abc import Iterable, Iterator
from itertools import islice

import torch

from torchdebug._introspect.peek import peek, scope_of
from torchdebug._introspect.source import last_binding, statements_of, targets_of
from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.graph import saved_values, walk
from torchdebug._torch_private.module_calls import is_module
from torchdebug._torch_private.storages import gradient_of
from torchdebug._util.describe import describe_tensor
from torchdebug._util.tensor_info import TensorInfo
from torchdebug._util.text import listed
from torchdebug.errors.diagnoses import backward
from torchdebug.errors.failure import Failure, shape_of
from torchdebug.errors.graph import age_of, nearest_module, node_name, node_of
from torchdebug.errors.trace_result import Location, NonFinite, Overflow
from torchdebug.errors.variables import Variables, tensors_among, values_in

_MOST_READ = 8
_MOST_NODES = 3000
_MOST_BYTES_READ = 2**28


def diagnose(failure: Failure) -> Iterator[str | Location]:
    if not failure.is_about_nans:
        return
    found = failure.trace.non_finite if failure.trace else None
    if failure.trace and (failure.trace.repeated or failure.trace.remarks):
        repeated = failure.trace.repeated
        # `--trace` has also seen the lines that prepare the model's input.
        if repeated and repeated.was_given and found and not found.was_given:
            repeated = found
        if repeated:
            yield from _repeated(failure, repeated)
        yield from failure.trace.remarks
        return
    found = found or _first_saved_nan(failure.with_nans, failure.variables)
    in_data = _bad_batch(failure, found)
    if found and found.location.filename:
        yield found.location
        yield from _traced(failure, found)
        if in_data:
            yield in_data
        return
    if failure.backward and not in_data:
        yield from backward.failed_operation(failure)
        return
    weights = list(_parameters_with_nans(failure))
    if weights or in_data:
        if in_data:
            yield in_data
        if weights:
            yield (
                f"The weights themselves hold NaNs ({listed(weights, 2)}), so an earlier update or the "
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
    elif gradients := list(_non_finite_gradients(failure)):
        yield (
            f"Gradients are not finite, among them that of {gradients[-1]}. "
            f"`{failure.host.trace}` gives the operation and the line."
        )
    elif not failure.trace and (failure.with_nans or isinstance(failure.error, FloatingPointError)):
        yield f"`{failure.host.trace}` gives the operation and the line that made the first NaN or infinity."


def _repeated(failure: Failure, found: NonFinite[Location]) -> Iterator[str | Location]:
    """Describe what `--check-finite` found. It knows more than a trace about tensors from outside."""
    if found.infinity and not found.infinity.may_be_meant:
        found = found.infinity
    location = found.location
    yield location
    if not found.was_given:
        yield from _traced(failure, found)
        return
    what = "NaN" if found.is_nan else "infinity"
    use = f"{location.operation} was the first to use it, {failure.where(location)}"
    if found.source:
        yield f"The {what} was already in {found.source}: {use}."
    else:
        yield f"The {what} came from a tensor or a kernel that was not followed: {use}."


def _traced(failure: Failure, found: NonFinite[Location]) -> Iterator[str]:
    operation = "a cast" if found.location.operation == "to_copy" else found.location.operation
    where = failure.where(found.location)
    what = "NaN" if found.is_nan else "infinite"
    if found.was_given:
        held = "NaN was already in" if found.is_nan else "infinity was already in a mask,"
        yield f"The {held} the data or the weights: {operation} was the first to use it, {where}."
    elif found.is_mask:
        yield f"The infinity was written by {operation} {where}, and nothing masked it out afterwards."
    elif found.in_gradient:
        yield f"The first {what} gradient came from {operation}, the backward of an operation {where}."
    else:
        yield f"The first {'NaN' if found.is_nan else 'infinite value'} came from {operation} {where}."
    infinity = found.infinity
    if found.overflow:
        yield from _overflowed(found.overflow, in_gradient=found.in_gradient)
    elif infinity and not infinity.may_be_meant:
        made = infinity.location
        yield f"It was given an infinity made by {made.operation} {failure.where(made)}."
    elif "softmax" in operation and infinity and found.is_nan and not found.was_given:
        yield "Softmax gives NaN for a row that is -inf throughout, as when a mask hides every position."
    elif infinity:
        yield "It was given an infinity that came from a mask, the data or the weights."
    elif found.operands:
        yield f"It was given {listed([_with_range(each) for each in found.operands])}."
        if operation.startswith("nll_loss") and found.is_nan:
            yield "A mean cross-entropy is 0/0 if every target is ignored."


def _overflowed(overflow: Overflow, *, in_gradient: bool) -> Iterator[str]:
    given = "the gradient that it was given" if in_gradient else "its input"
    yield (
        f"It overflowed {overflow.dtype}, which ends at {overflow.limit:.5g}: "
        f"{given} reached {overflow.largest_input:.5g}."
    )
    if overflow.dtype == "float16":
        yield "Make the values smaller, compute this part in float32, or use bfloat16."


def _with_range(tensor: TensorInfo) -> str:
    form = f"{tensor.dtype}{list(tensor.shape)}"
    return f"{form} ({tensor.values})" if tensor.values else form


def _parameters_with_nans(failure: Failure) -> Iterator[str]:
    """Read only the first few parameters, since an update that went wrong reaches nearly all."""
    for tensor in islice(failure.variables.parameters(), _MOST_READ):
        if (values := failure.values(tensor)) and values.nans:
            yield failure.variables.parameter_name(tensor) or ""


def _non_finite_gradients(failure: Failure) -> Iterator[str]:
    """Read only the first few gradients, since backward carries a NaN towards the first layers."""
    for tensor in islice(failure.variables.parameters(), _MOST_READ):
        gradient = gradient_of(tensor)
        values = None if gradient is None else failure.values(gradient)
        if values and (values.nans or values.infinities):
            yield failure.variables.parameter_name(tensor) or ""


def _first_saved_nan(tensors: Iterable[torch.Tensor], variables: Variables) -> NonFinite[Location] | None:
    """Return the earliest node behind `tensors` that saved a NaN. Give up if there is too much to read."""
    bytes_read = 0
    for node in sorted(walk(map(node_of, tensors)), key=age_of)[:_MOST_NODES]:
        for tensor in (tensor for saved in saved_values(node) for tensor in saved.held):
            bytes_read += describe_tensor(tensor).nbytes
            if bytes_read > _MOST_BYTES_READ:
                return None
            values = describe_tensor(tensor, values=True).values
            if values and values.nans:
                location = Location.near(nearest_module(node, variables), node_name(node))
                return NonFinite(location, is_nan=True, nans=values.nans)
    return None


def _bad_batch(failure: Failure, found: NonFinite[Location] | None) -> str | None:
    """Return a sentence that names the tensor and the sample, if the error's NaN came with the data."""
    if found and found.location.filename and not (found.infinity or found).was_given:
        return None  # The trace saw an operation make it.
    for name, tensor in islice(dict(_data(failure)).items(), _MOST_READ):
        values = failure.values(tensor)
        if values is None or not shape_of(tensor):
            continue
        if values.nans:  # Data may hold NaNs that are masked out, so they must match those of the error.
            count_matches = not found or not found.nans or found.nans == values.nans
            is_at_fault = count_matches or any(tensor is each for each in failure.with_nans)
        else:  # A mask holds infinities on purpose.
            is_at_fault = values.infinities > 0 and "mask" not in name
        if is_at_fault:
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
    for frame, place in failure.places(users_only=True):
        scope = scope_of(frame)
        values = {name: scope.get(name) for loop in place.loops for name in targets_of(loop)}
        for statement in statements_of(place.scope):
            if isinstance(statement, ast.Assign) and statement.lineno <= frame.line:
                for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
                    if is_module(peek(call.func, scope)) and not is_module(frame.receiver):
                        values |= values_in(call.args, scope)
        for name, value in values.items():
            binding = last_binding(place.scope, name, frame.line)
            sources = values_in([binding.value], scope) if isinstance(binding, ast.Assign) else {}
            if not any(map(is_module, sources.values())):  # What a module has returned is not data.
                tensors = tensors_among({name: value}).items()
                yield from (pair for pair in tensors if not describe_tensor(pair[1]).requires_grad)

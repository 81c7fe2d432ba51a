"""Tensors that NumPy cannot read, as when plotting losses that still have their graph."""

import re
from collections.abc import Iterator

from torchdebug._introspect.peek import scope_of
from torchdebug._util.describe import describe_tensor, is_tensor
from torchdebug.errors.failure import Failure, shape_of
from torchdebug.errors.operands import shares_memory, values_in
from torchdebug.errors.variables import tensors_among

_REFUSED = re.compile(r"numpy\(\) on Tensor that requires grad|convert \S+ device type tensor to numpy")


def diagnose(failure: Failure) -> Iterator[str]:
    # NumPy calls `Tensor.__array__`. Where the user called `.numpy()`, torch's own message says enough.
    refused = failure.frames[-1].receiver if failure.frames else None
    if not _REFUSED.search(failure.message) or not is_tensor(refused):
        return
    for frame, place in failure.users_places()[:1]:
        for name, value in values_in(place.expressions, scope_of(frame)).items():
            for path, tensor in tensors_among({name: value}).items():
                if not shares_memory(tensor, refused):
                    continue
                info = describe_tensor(refused)
                state = "a graph attached" if info.requires_grad else f"data on {info.device}"
                if path == name:
                    yield f"`{name}` has {state}, so NumPy cannot read it. Use `{name}.detach().cpu()`."
                else:
                    method = "`.detach().cpu()`" if shape_of(tensor) else "`.item()`"
                    yield (
                        f"`{name}` holds tensors with {state}, which NumPy cannot read. "
                        f"Store the {method} of each."
                    )
                return

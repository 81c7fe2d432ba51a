"""Tensors that NumPy cannot read, as when plotting losses that still have their graph."""

import re
from collections.abc import Iterator

from torchdebug._describe import describe_tensor
from torchdebug._introspect.peek import scope_of
from torchdebug.errors.failure import Failure, shape_of
from torchdebug.errors.operands import values_in
from torchdebug.errors.variables import tensors_among

_REFUSED = re.compile(r"numpy\(\) on Tensor that requires grad|convert \S+ device type tensor to numpy")


def diagnose(failure: Failure) -> Iterator[str]:
    if not _REFUSED.search(failure.message):
        return
    for frame, place in failure.users_places()[:1]:
        for name, value in values_in(place.expressions, scope_of(frame)).items():
            for path, tensor in tensors_among({name: value}).items():
                info = describe_tensor(tensor)
                if not (info.requires_grad if "grad" in failure.message else info.device != "cpu"):
                    continue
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

"""An image or a signal that has shrunk to less than a pooling window or a kernel."""

import re
from collections.abc import Iterator

from torchdebug._util.describe import is_tensor
from torchdebug.errors.diagnoses import layer_shape
from torchdebug.errors.failure import Failure, shape_of, squeezed

_POOLING = re.compile(r"Output size is too small|Invalid computed output size|smaller than kernel size")
_CONVOLUTION = "Kernel size can't be greater than actual input size"


def diagnose(failure: Failure) -> Iterator[str]:
    given = failure.layer.first_argument if failure.layer else None
    if given is None:
        given = next((tensor for _, tensor in failure.operands(by_shape=True)), None)
    shape = shape_of(given) if is_tensor(given) else None
    if _POOLING.search(failure.message):
        name = failure.name_of(failure.layer) if failure.layer else "The pooling"
        yield f"{name} got {shape or 'an input'}, which is smaller than its window."
    elif _CONVOLUTION in failure.message:
        yield from layer_shape.diagnose(failure)
    else:
        return
    first = failure.calls[0].first_argument if failure.calls else None
    start = shape_of(first) if is_tensor(first) else []
    if len(start) > 2 and sorted(squeezed(start)) != sorted(squeezed(shape or [])):
        yield (
            f"The model's input was {start}, and earlier layers have shrunk it. "
            "Use larger inputs, or less pooling and stride."
        )

"""One of torch's layers was given something else where it takes a tensor."""

from collections.abc import Iterator

import numpy

from torchdebug._introspect.peek import is_a
from torchdebug._torch_private.module_calls import is_module
from torchdebug._util.describe import is_tensor
from torchdebug.errors.failure import Failure
from torchdebug.errors.provenance import source_of_input


def diagnose(failure: Failure) -> Iterator[str]:
    call = failure.layer
    if call is None or not isinstance(failure.error, TypeError | AttributeError):
        return
    given = call.first_argument
    kind = type(given).__name__
    if not call.arguments or is_tensor(given) or kind not in failure.message:
        return
    source = source_of_input(failure)
    hint = ""
    if is_a(given, numpy.ndarray):
        hint = " Convert it with torch.from_numpy."
    elif type(given) is tuple and given and is_tensor(given[0]):
        hint = " If that is an output together with a state or weights, pass on its `[0]`."
    elif type(given).__module__.startswith("PIL."):
        hint = " Convert it with `transforms.ToTensor()`."
    elif is_module(given):
        hint = f" `{kind}(x)` builds a layer and does not apply it: make the layer first, then call it."
    elif given is None and source:
        hint = " Is a `return` missing?"
    what = (
        "None" if given is None else f"{'an' if kind[0] in 'aeiouAEIOU' or kind == 'ndarray' else 'a'} {kind}"
    )
    yield f"{failure.name_of(call)} takes a tensor, but got {what}{source}.{hint}"

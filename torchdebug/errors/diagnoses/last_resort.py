"""Where no diagnosis knows the cause: what failed, and what it was given."""

from collections.abc import Iterator
from types import FunctionType

from torchdebug._introspect.module_paths import class_name
from torchdebug._introspect.peek import attribute
from torchdebug._util.describe import describe_tensor, is_tensor
from torchdebug._util.text import listed
from torchdebug.errors.failure import Failure
from torchdebug.errors.provenance import source_of_input


def diagnose(failure: Failure) -> Iterator[str]:
    call = failure.layer
    tensor = call.first_argument if call else None
    if call and is_tensor(tensor):
        settings = attribute(call.module, "extra_repr")
        # Only one of torch's own layers is trusted to describe itself.
        is_torchs = type(call.module).__module__.startswith("torch.nn.modules.")
        if is_torchs and type(settings) is FunctionType and (text := settings(call.module)):
            layer = f"{class_name(call.module)}({text})"
            given = f"{describe_tensor(tensor)}{source_of_input(failure)}"
            yield f"{failure.name_of(call)} is {layer}, and got {given}."
    if failure.trace and (refused := failure.trace.refused) and refused.operands:
        operands = listed([str(operand) for operand in refused.operands])
        yield f"The operation that failed is {refused.operation}, on {operands}."

"""A CUDA error after which the process can no longer use the device."""

from collections.abc import Iterator

from torchdebug._torch_private.cuda import device_fault
from torchdebug.errors.failure import Failure


def diagnose(failure: Failure) -> Iterator[str]:
    if not failure.is_device_broken:
        return
    fault = device_fault() or ""
    if fault.rpartition(": ")[2] not in failure.message:
        yield f"This error follows from an earlier one, which the GPU still reports: {fault}."
    yield (
        "The line and the module above are unreliable: CUDA reports a failed kernel at some later call. "
        "This process cannot use the GPU again, so restart it (in a notebook, restart the kernel)."
    )
    is_assert = "assert" in failure.message + fault
    usual = " A device-side assert is usually an index or a label out of range." if is_assert else ""
    yield f"To find the real line, run on the CPU, or set CUDA_LAUNCH_BLOCKING=1 before CUDA starts.{usual}"

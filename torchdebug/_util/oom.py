"""Telling from an exception whether memory ran out, and whether the device survived. Imports no torch."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchdebug._util.sizes import GIB, KIB, MIB
from torchdebug._util.text import plain_message

_DRIVER = r"(?:(?:CUDA|HIP) (?:driver |runtime )?error|Triton Error \[(?:CUDA|HIP)\]): "
_CERTAIN = re.compile(
    r"(?:CUDA|XPU|HIP|MPS backend|CPU) out of memory|would exceed allowed memory"
    rf"|{_DRIVER}out of memory|Cuda failure (?:2 )?'out of memory'|Failed to CUDA (?:host )?c?alloc"
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|Invalid buffer size: \d"
    r"|DefaultCPUAllocator: (?:can't allocate|not enough) memory"
    r"|(?:CUBLAS|CUSOLVER|CUSPARSE|CUDNN)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED"
    r"|CUDNN_STATUS_\w*(?:DEVICE|HOST)_ALLOCATION_FAILED"
    # On a MIG slice or a Jetson, the allocator fails while it asks NVML for the figures of its own message.
    r"|NVML_SUCCESS == .* INTERNAL ASSERT FAILED at .*CUDACachingAllocator"
)
_POSSIBLE = re.compile(
    r"CUDNN_STATUS_NOT_SUPPORTED|unable to find an engine|Unable to find a valid cuDNN algorithm"
    r"|(?:CUBLAS|CUDNN)_STATUS_NOT_INITIALIZED|when calling `cu(?:blas|solverDn|sparse)Create"
)
_REQUEST = re.compile(
    r"(?:[Tt]ried to allocate|Requested\s*:|Invalid buffer size:) (\d+(?:\.\d+)?) ?(?:bytes|([KMGT])i?B)"
)
_SIZE = r"(\d+(?:\.\d+)?) (?:bytes|([KMGT])iB)"
_USAGE = re.compile(
    rf"total capacity of {_SIZE} of which {_SIZE} is free.*? {_SIZE} is allocated by PyTorch.*?"
    rf" {_SIZE} is reserved by PyTorch but unallocated",
    re.DOTALL,
)
_BYTES_IN = {None: 1, "K": KIB, "M": MIB, "G": GIB, "T": 1024 * GIB}  # MPS writes GB and means GiB.

# Values of cudaError_t. A "sticky" error is one that every later CUDA call in the process returns too.
_CUDA_OUT_OF_MEMORY = 2
_STICKY_CODES = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})
_STICKY = re.compile(
    rf"{_DRIVER}(?:device-side assert|an illegal (?:memory access|instruction)"
    r"|the launch timed out|hardware stack error|misaligned address|invalid program counter"
    r"|operation not supported on global/shared address space|unspecified launch failure"
    r"|uncorrectable (?:ECC|NVLink) error)"
)
_FROM_A_GPU_LIBRARY = re.compile(r"CUDA|HIP|CU[A-Z]+_|cu[A-Z]|Triton|NCCL|unable to find an engine")


@dataclass(frozen=True)
class Usage:
    """What filled a GPU at the moment of a failure, in bytes, as the allocator's message gives it."""

    capacity: int
    free: int
    allocated: int
    cached: int
    """Reserved by the allocator, and unused."""

    @property
    def outside(self) -> int:
        """What CUDA itself and other processes took."""
        return max(0, self.capacity - self.free - self.allocated - self.cached)


@dataclass(frozen=True)
class OutOfMemory:
    wanted: int | None
    """The bytes asked for, where the message says."""
    certain: bool
    """False for library errors that often, but not always, mean memory."""
    device: str | None = field(default=None, compare=False)
    """Such as `cuda:1` or `cpu`, where the message says."""
    usage: Usage | None = field(default=None, compare=False)


def out_of_memory(error: BaseException) -> OutOfMemory | None:
    """What `error` itself says about memory; None if it is another kind of error."""
    if not isinstance(error, RuntimeError | MemoryError) or is_sticky(error):
        return None
    message = plain_message(error)
    certain = (
        isinstance(error, MemoryError)
        or any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__)
        or _error_code(error) == _CUDA_OUT_OF_MEMORY
        or bool(_CERTAIN.search(message))
    )
    if not certain and not _POSSIBLE.search(message):
        return None
    return OutOfMemory(_wanted(message), certain, _device(message), _usage(message))


def is_sticky(error: BaseException) -> bool:
    """Return whether `error` comes from a CUDA context that is unusable until the process restarts.

    After a failed kernel, the next library to be called reports it in its own words, which may be those
    for running out of memory. So where the message does not settle it, the device is asked.
    """
    if not isinstance(error, RuntimeError):
        return False
    message = plain_message(error)
    if _error_code(error) in _STICKY_CODES or _STICKY.search(message):
        return True
    if "torch" not in sys.modules or not _FROM_A_GPU_LIBRARY.search(message):
        return False
    from torchdebug._torch_private.cuda import device_fault

    return device_fault() is not None


def chain(error: BaseException) -> Iterator[BaseException]:
    """`error`, then every cause and context behind it, each once, suppressed ones included."""
    seen = set()
    pending = [error]
    while pending:
        current = pending.pop()
        if id(current) not in seen:
            seen.add(id(current))
            yield current
            pending += [link for link in (current.__context__, current.__cause__) if link is not None]


def _wanted(message: str) -> int | None:
    if (request := _REQUEST.search(message)) is None:
        return None
    return _in_bytes(*request.groups()) or None


def _usage(message: str) -> Usage | None:
    if (figures := _USAGE.search(message)) is None:
        return None
    numbers = figures.groups()[::2]
    prefixes = figures.groups()[1::2]
    return Usage(*map(_in_bytes, numbers, prefixes))


def _in_bytes(number: str, prefix: str | None) -> int:
    return round(float(number) * _BYTES_IN[prefix])


def _device(message: str) -> str | None:
    if numbered := re.search(r"(CUDA|HIP|XPU) out of memory.*?\bGPU (\d+)", message):
        return f"{'xpu' if numbered[1] == 'XPU' else 'cuda'}:{numbered[2]}"
    if "NVML_SUCCESS" in message and "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        return f"cuda:{sys.modules['torch'].cuda.current_device()}"
    return "cpu" if "CPU" in message else None


def _error_code(error: BaseException) -> int | None:
    code = vars(error).get("error_code")
    return code if isinstance(code, int) and type(error).__name__ == "AcceleratorError" else None

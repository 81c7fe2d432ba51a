"""Telling from an exception whether memory ran out, and whether the device survived. Needs no torch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from torchdebug._sizes import GIB, KIB, MIB
from torchdebug._text import plain_message

_CERTAIN = re.compile(
    r"(?:CUDA|XPU|HIP|MPS backend|CPU) out of memory|would exceed allowed memory"
    r"|(?:CUDA|HIP) (?:driver )?error: out of memory"
    r"|DefaultCPUAllocator: (?:can't allocate|not enough) memory"
    r"|(?:CUBLAS|CUSOLVER|CUSPARSE|CUDNN)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED"
    r"|CUDNN_STATUS_\w*(?:DEVICE|HOST)_ALLOCATION_FAILED"
)
_POSSIBLE = re.compile(
    r"CUDNN_STATUS_NOT_SUPPORTED|unable to find an engine|Unable to find a valid cuDNN algorithm"
)
_REQUEST = re.compile(r"(?:[Tt]ried to allocate|Requested\s*:) (\d+(?:\.\d+)?) ?(?:bytes|([KMGT])i?B)")
_BYTES_IN = {None: 1, "K": KIB, "M": MIB, "G": GIB, "T": 1024 * GIB}  # MPS writes GB and means GiB.

_CUDA_OUT_OF_MEMORY = 2
_STICKY_CODES = frozenset({226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})
_STICKY = re.compile(
    r"(?:CUDA|HIP) (?:driver )?error: (?:device-side assert|an illegal (?:memory access|instruction)"
    r"|the launch timed out|hardware stack error|misaligned address|invalid program counter"
    r"|operation not supported on global/shared address space|unspecified launch failure)"
)


@dataclass(frozen=True)
class OutOfMemory:
    wanted: int | None
    """The bytes asked for, where the message says."""
    certain: bool
    """False for library errors that often, but not always, mean memory."""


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
    return OutOfMemory(_wanted(message), certain)


def is_sticky(error: BaseException) -> bool:
    """Whether `error` leaves the CUDA context unusable until the process restarts."""
    return isinstance(error, RuntimeError) and (
        _error_code(error) in _STICKY_CODES or bool(_STICKY.search(plain_message(error)))
    )


def chain(error: BaseException) -> Iterator[BaseException]:
    """`error`, then every cause and context behind it, each once, suppressed ones included."""
    seen, pending = set(), [error]
    while pending:
        if id(current := pending.pop()) not in seen:
            seen.add(id(current))
            yield current
            pending += [link for link in (current.__context__, current.__cause__) if link is not None]


def _wanted(message: str) -> int | None:
    if (request := _REQUEST.search(message)) is None:
        return None
    number, prefix = request.groups()
    return round(float(number) * _BYTES_IN[prefix]) or None


def _error_code(error: BaseException) -> int | None:
    code = vars(error).get("error_code")
    return code if isinstance(code, int) and type(error).__name__ == "AcceleratorError" else None

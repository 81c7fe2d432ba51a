"""CUDA's contexts, allocator settings and allocation history."""

import torch

from torchdebug._torch_private import private, unavailable

_CONTEXTS = "Telling which CUDA devices are in use"


def has_context(index: int) -> bool:
    """Whether this process already works on that device. Asking starts nothing."""
    if not torch.cuda.is_initialized():
        return False
    has_primary_context = private("torch._C:_cuda_hasPrimaryContext", _CONTEXTS)
    if not unavailable(_CONTEXTS) and has_primary_context(index):
        return True
    return torch.cuda.max_memory_reserved(index) > 0

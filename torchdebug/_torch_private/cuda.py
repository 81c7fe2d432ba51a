"""CUDA's contexts, streams, generators, allocator settings and allocation history."""

from typing import Any

import torch

from torchdebug._torch_private import goes_without, private

_CONTEXTS = "Telling which CUDA devices are in use"
_SETTINGS = "Changing allocator settings after import"
_READING_SETTINGS = "Reading allocator settings"
_HISTORY = "Recording allocation history"
_WORKSPACES = "Releasing cuBLAS workspaces"
_NO_PRIVATE_POOL = (0, 0)
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def has_context(index: int) -> bool:
    """Whether this process already works on that device. Asking starts nothing."""
    if not torch.cuda.is_initialized():
        return False
    has_primary_context = private("torch._C:_cuda_hasPrimaryContext", _CONTEXTS)
    instead = "A device counts once it has held a tensor."
    if not goes_without(_CONTEXTS, instead) and has_primary_context(index):
        return True
    return torch.cuda.max_memory_reserved(index) > 0


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured. Asking starts nothing."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def device_fault() -> str | None:
    """Return the error that has made a GPU of this process unusable, or None if all of them still work.

    After a kernel has failed, every CUDA call reports it. This one neither waits nor allocates.
    """
    if not torch.cuda.is_initialized():
        return None
    try:
        if not torch.cuda.is_current_stream_capturing():  # A query would invalidate the capture.
            for index in filter(has_context, range(torch.cuda.device_count())):
                torch.cuda.current_stream(index).query()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def is_on_side_stream() -> bool:
    """Return whether kernels now go to a stream other than the default, as they do in a graph capture."""
    if not torch.cuda.is_initialized():
        return False
    if _raw_stream is not None:  # This is asked for each recorded operator, and a `Stream` is slow to make.
        return bool(_raw_stream(-1))
    return bool(torch.cuda.current_stream(torch.cuda.current_device()).stream_id)


def set_state_quietly(generator: torch.Generator, state: torch.Tensor) -> None:
    """Set a generator's state without making cuDNN's RNNs seed their dropout again.

    `set_state` asks for that with a flag on the generator object, so it is called on a second object that
    shares the first one's state.
    """
    if generator.device.type == "cuda":
        generator = generator.graphsafe_get_state()
    generator.set_state(state)


def allocator_settings() -> str | None:
    """The settings in force, or None on a torch before 2.12 that has not started CUDA yet."""
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        return str(torch._C._accelerator_getAllocatorSettings())
    if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
        return None
    read = private("torch.cuda.memory:_snapshot", _READING_SETTINGS)
    if goes_without(_READING_SETTINGS, "Those in the environment are kept; any others may be lost."):
        return None
    return str(read()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


def set_allocator_settings(settings: str) -> None:
    """Some settings that are left out go back to their defaults, so pass them all."""
    if hasattr(torch._C, "_accelerator_setAllocatorSettings"):
        torch._C._accelerator_setAllocatorSettings(settings)
    else:  # Torch 2.8.
        private("torch.cuda.memory:_set_allocator_settings", _SETTINGS)(settings)


def record_history(**options: object) -> None:
    private("torch.cuda.memory:_record_memory_history", _HISTORY)(**options)


def snapshot() -> dict[str, Any]:
    """The allocator's segments and history, as PyTorch's memory viewer reads them."""
    return dict(private("torch.cuda.memory:_snapshot", _HISTORY)())


def release_workspaces() -> None:
    """Free the scratch memory of cuBLAS, which the next matrix product allocates again."""
    if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
        return
    clear = private("torch._C:_cuda_clearCublasWorkspaces", _WORKSPACES)
    if not goes_without(_WORKSPACES, "They stay allocated.") and not has_captured_graphs():
        clear()


def has_captured_graphs() -> bool:
    """Return whether a CUDA graph has been captured, which fixes addresses. Its private pool shows that."""
    if torch.cuda.get_allocator_backend() != "native":
        return False
    return any(tuple(each["segment_pool_id"]) != _NO_PRIVATE_POOL for each in torch.cuda.memory_snapshot())

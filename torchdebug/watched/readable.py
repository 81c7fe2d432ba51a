"""Which tensors we may read: ordinary ones, on which torch's reductions work and run no one else's code."""

from typing import TypeGuard

from torch import Tensor

from torchdebug.recompute.saved import plain_storage

_DEVICES = ("cpu", "cuda", "mps", "xpu")


def is_plain(tensor: object) -> TypeGuard[Tensor]:
    """Return whether it is an ordinary dense tensor, of any dtype, with values that are in memory."""
    if not isinstance(tensor, Tensor):
        return False
    storage = plain_storage(tensor)
    if storage is None or not storage.nbytes() or not tensor.numel():
        return False
    return tensor.is_cuda or tensor.device.type in _DEVICES


def is_readable(tensor: object) -> TypeGuard[Tensor]:
    """Return whether it is plain, and of a floating-point dtype. Torch has few reductions for 8-bit ones."""
    return is_plain(tensor) and tensor.is_floating_point() and tensor.itemsize > 1

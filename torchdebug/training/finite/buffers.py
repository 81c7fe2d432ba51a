"""Undoes what a NaN does to buffers. Forward writes BatchNorm's statistics long before any check."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchdebug._introspect.module_paths import module_table
from torchdebug._torch_private.dispatch import unobserved
from torchdebug.recompute.saved import plain_storage
from torchdebug.training.finite.check import is_finite

_MOST_ELEMENTS = 2**16


class _Copy(NamedTuple):
    """A module's buffers of one dtype and device, copied by one kernel."""

    names: list[str]
    sizes: list[int]
    values: Tensor


class BufferCopies:
    """The small floating-point buffers of each module that is called, as they were when the step began."""

    def __init__(self) -> None:
        self._copies: dict[nn.Module, list[_Copy]] = module_table()

    def save(self, module: nn.Module) -> None:
        if module in self._copies:
            return
        groups: defaultdict[object, dict[str, Tensor]] = defaultdict(dict)
        with unobserved():
            for name, buffer in module.named_buffers():
                if is_plain_float(buffer) and buffer.numel() <= _MOST_ELEMENTS:
                    groups[buffer.device, buffer.dtype][name] = buffer.flatten()
            self._copies[module] = [
                _Copy(list(group), [len(each) for each in group.values()], torch.cat(list(group.values())))
                for group in groups.values()
            ]

    def restore_spoilt(self) -> list[Tensor]:
        """Put back the buffers that were finite and no longer are, and return them."""
        restored = []
        for module, copies in self._copies.items():
            buffers = dict(module.named_buffers())
            for copy in copies:
                for name, before in zip(copy.names, copy.values.split(copy.sizes), strict=True):
                    buffer = buffers.get(name)
                    if buffer is None or buffer.numel() != len(before):
                        continue
                    if not is_finite(buffer) and is_finite(before):
                        buffer.data.copy_(before.view(buffer.shape))
                        restored.append(buffer)
        return restored

    def forget(self) -> None:
        self._copies.clear()


def is_plain_float(tensor: Tensor) -> bool:
    """Return whether it is an ordinary tensor, with values that can be tested for NaNs."""
    if nn.parameter.is_lazy(tensor) or plain_storage(tensor) is None:
        return False
    return tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() > 0

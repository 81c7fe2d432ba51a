"""Moving what backward needs to the host, for when recomputing is not enough."""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from torchdebug._torch_private.autograd import top_hooks
from torchdebug.recompute.hooks import may_push, packing
from torchdebug.recompute.kept import Kept
from torchdebug.recompute.policy import Policy
from torchdebug.recompute.saved import Saved, lies_in_parameter

# Autograd saves some tensors before their kernel has filled them, so each waits for a few more.
_DELAY = 6


class Offloader(Policy):
    def __init__(self) -> None:
        super().__init__()
        self._waiting: deque[weakref.ref[Saved | Kept]] = deque()

    def stored(self, holder: object, tensor: Tensor) -> None:
        if isinstance(holder, Saved | Kept) and not tensor.is_cpu and not lies_in_parameter(tensor):
            self._waiting.append(weakref.ref(holder))
            self._move(keep=_DELAY)

    def closed(self, outputs: int, dropped: int) -> None:
        super().closed(outputs, dropped)
        self._move(keep=0)

    @contextmanager
    def without_recomputing(self) -> Iterator[None]:
        if not may_push() or top_hooks() is not None:
            yield
            return
        with packing(self._pack):
            yield
        self._move(keep=0)

    def _pack(self, tensor: Tensor) -> Saved:
        self.stored(saved := Saved(tensor, None), tensor)
        return saved

    def _move(self, keep: int) -> None:
        while len(self._waiting) > keep:
            if (holder := self._waiting.popleft()()) is not None:
                holder.to_host()

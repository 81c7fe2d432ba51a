"""Reading numbers from a device without waiting for it."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdebug.watched.statistics import Array, values_of


class _Request(NamedTuple):
    backwards: int
    copies: list[Tensor]
    events: list[Any]
    then: Callable[[list[Tensor]], None]


class Readback:
    """A queue of scalars and small tensors on their way to the host. It holds no device memory and no graph.

    Callbacks run in the order of the requests: at once on a CPU, and otherwise at a later request.
    """

    def __init__(self) -> None:
        self._queue: deque[_Request] = deque()

    def request(self, scalars: Sequence[Tensor], then: Callable[[list[float]], None], backwards: int) -> None:
        """Pass the values to `then`, unless a `rewind` to fewer than `backwards` backwards comes first."""
        if not self._queue and all(each.is_cpu for each in scalars):
            then([each.item() for each in scalars])
            return
        self._send(scalars, lambda copies: then([float(copy) for copy in copies]), backwards)

    def request_arrays(
        self, tensors: Sequence[Tensor], then: Callable[[list[Array]], None], backwards: int
    ) -> None:
        """Like `request`, for many small tensors. Each arrives flat, with the values that it has now."""
        if all(each.is_cpu for each in tensors):
            arrays = [values_of(each.flatten().clone()) for each in tensors]
            self._send([], lambda _: then(arrays), backwards)
            return
        # One copy for each device and dtype.
        groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for index, tensor in enumerate(tensors):
            groups.setdefault((tensor.device, tensor.dtype), []).append(index)
        sizes = [each.numel() for each in tensors]

        def split(copies: list[Tensor]) -> None:
            parts = {}
            for indices, copy in zip(groups.values(), copies, strict=True):
                values = values_of(copy)
                for index, end in zip(indices, accumulate(sizes[each] for each in indices), strict=True):
                    parts[index] = values[end - sizes[index] : end]
            then([parts[index] for index in range(len(sizes))])

        joined = [torch.cat([tensors[index].flatten() for index in indices]) for indices in groups.values()]
        self._send(joined, split, backwards)

    def _send(self, tensors: Sequence[Tensor], then: Callable[[list[Tensor]], None], backwards: int) -> None:
        copies = [each.detach().to("cpu", non_blocking=True) for each in tensors]
        events = []
        for device in {each.device for each in tensors if not each.is_cpu}:
            events.append(torch.Event(device=device))
            events[-1].record(torch.accelerator.current_stream(device))
        self._queue.append(_Request(backwards, copies, events, then))
        while self._queue and all(event.query() for event in self._queue[0].events):
            self._deliver()

    def finish(self) -> None:
        while self._queue:
            for event in self._queue[0].events:
                event.synchronize()
            self._deliver()

    def rewind(self, backwards: int) -> None:
        self._queue = deque(each for each in self._queue if each.backwards <= backwards)

    def _deliver(self) -> None:
        request = self._queue.popleft()
        request.then(request.copies)

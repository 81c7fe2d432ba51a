"""Logs when each storage on a device is allocated and freed. Time is counted in operators."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.autograd import backward_id
from torchdebug._torch_private.dispatch import OperationMode, has_own_dispatch
from torchdebug._torch_private.graph import number_of, running_node
from torchdebug._torch_private.operators import PRODUCTS, Operator
from torchdebug.recompute.saved import lies_in_parameter

NEVER = 2**62
MOST_OPERATORS = 200_000


class Tag(Enum):
    """What a block is known to be. The old ones are left from the step before."""

    INPUT = auto()
    OUTPUT = auto()
    OLD_OUTPUT = auto()
    CACHE = auto()  # A transformer's key-value cache.
    OLD_GRADIENT = auto()
    NEW_GRADIENT = auto()
    NEW_STATE = auto()  # The optimizer's.


@dataclass(slots=True, eq=False)
class Block:
    """One storage, with the times at which it was allocated and freed."""

    nbytes: int
    born: int
    """-1 if it is older than the log."""
    is_like_weight: bool = False
    """A weight's cast or gradient, which is the same size whatever the batch."""
    is_float32: bool = False
    side: int = 0
    """Its number of rows, if it is a square matrix of no layer's width, such as one of similarities."""
    died: int = NEVER
    tag: Tag | None = None


def storages_on(device: torch.device, tensors: Iterable[Tensor]) -> Iterator[UntypedStorage]:
    for tensor in tensors:
        with suppress(RuntimeError, ValueError):  # Sparse, lazy, or inside a torch.func transform.
            if not has_own_dispatch(tensor) and (storage := Tensor.untyped_storage(tensor)).device == device:
                yield storage


def bytes_on(device: torch.device, tensors: Iterable[Tensor]) -> int:
    return sum({id(storage): storage.nbytes() for storage in storages_on(device, tensors)}.values())


class AllocationLog(OperationMode):
    """A dispatch mode that logs results. It keeps none alive, and sees no operator's internal buffers."""

    def __init__(self, device: torch.device, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.device = device
        self.time = 0
        self.blocks: list[Block] = []
        self.nodes: list[tuple[int, int]] = []
        """Pairs of a time in backward and the number of the autograd node that was running."""
        self.products: list[int] = []
        """The times of the matrix products before backward."""
        self.is_in_backward = False
        self._backward: int | None = None
        self._live: dict[int, tuple[weakref.ref[UntypedStorage], Block]] = {}
        self._weight_shapes = {_sizes(weight) for weight in weights if not is_lazy(weight)}
        self._widths = {size for sizes in self._weight_shapes for size in sizes}

    def enter(self, storage: UntypedStorage, born: int = -1) -> Block:
        if (key := id(storage)) not in self._live:
            block = Block(storage.nbytes(), born)
            self.blocks.append(block)
            self._live[key] = weakref.ref(storage, partial(self._freed, key)), block
        return self._live[key][1]

    def block_of(self, storage: UntypedStorage) -> Block | None:
        return self._live[id(storage)][1] if id(storage) in self._live else None

    def close(self) -> None:
        self._live.clear()

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operator.function(*args, **kwargs)
        if not operator.is_view and operator.name[-1] != "_" and self.time < MOST_OPERATORS:
            if operator.name in PRODUCTS and not self.is_in_backward:
                self.products.append(self.time)
            if operator.name == "_to_copy" and lies_in_parameter(args[0]) and args[0].is_contiguous():
                self._weight_shapes.add(_sizes(args[0]))  # It may be a slice, as in a chunked loss.
            self._log(result, (args, kwargs), may_alias=operator.is_foreign or bool(operator.written))
        return result

    def _log(self, result: Any, arguments: Any, *, may_alias: bool) -> None:
        old = set(map(id, storages_on(self.device, tensors_in(arguments, 3)))) if may_alias else ()
        for tensor in tensors_in(result, 2):
            for storage in storages_on(self.device, [tensor]):
                if id(storage) not in old and id(storage) not in self._live:
                    block = self.enter(storage, self.time)
                    block.is_like_weight = self._is_like_weight(tensor, arguments)
                    block.is_float32 = tensor.dtype is torch.float32
                    sizes = _sizes(tensor)
                    if len(sizes) == 2 and sizes[0] == sizes[1] and sizes[0] not in self._widths:
                        block.side = sizes[0]
        node = running_node() if self.is_in_backward else None
        number = None if node is None else number_of(node)
        if number is not None:
            if self._backward is None:
                self._backward = backward_id()
            if backward_id() == self._backward:  # A backward inside a node has numbers of its own.
                self.nodes.append((self.time, number))
        self.time += 1

    def _is_like_weight(self, tensor: Tensor, arguments: Any) -> bool:
        sizes = _sizes(tensor)
        if tensor.is_nested or sizes not in self._weight_shapes:
            return False
        inputs = tensors_in(arguments, 3)
        if not self.is_in_backward and any(each.dim() and _sizes(each) != sizes for each in inputs):
            self._weight_shapes.discard(sizes)  # An activation has this shape too.
            return False
        return True

    def _freed(self, key: int, reference: object) -> None:
        if (entry := self._live.pop(key, None)) is not None:
            entry[1].died = self.time


def _sizes(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape in a form that transposing and squeezing do not change."""
    return () if tensor.is_nested else tuple(sorted(size for size in tensor.shape if size != 1))

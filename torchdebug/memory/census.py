"""Every live tensor storage in the process, found without running any of the user's code.

On the CPU, a tensor that only C++ holds is missed unless a graph saved it, and tensors made from overlapping
slices of one NumPy array are each counted in full. Torch 2.8 cannot say whether a saved tensor is behind
hooks, so there a user's unpack hook runs up to its first tensor operation.
"""

import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import compress
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch.autograd.graph import Node

from torchdebug._torch_private.dispatch import without_other_modes, without_overrides
from torchdebug._torch_private.graph import saved_values, walk
from torchdebug._torch_private.storages import gradient_of, graph_of, has_memory, storages_of
from torchdebug._util.describe import is_tensor
from torchdebug._util.interpreter import collector_paused

Address: TypeAlias = tuple[torch.device, int]
Result = TypeVar("Result")


class Deadline:
    """A time limit that remembers whether it cut anything short."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._start = time.monotonic()
        self._seconds = seconds
        self.was_hit = False

    def passed(self, share: float = 1.0) -> bool:
        """Whether that share of the time is gone. Early stages ask for less, to leave time for the rest."""
        late = time.monotonic() - self._start > share * self._seconds
        self.was_hit |= late
        return late


@contextmanager
def undisturbed() -> Iterator[None]:
    """Keep the user's code from running: subclasses' overrides, dispatch modes, and finalizers."""
    with collector_paused(), without_overrides(), without_other_modes():
        yield


def runs_eagerly(function: Callable[[], Result]) -> Callable[[], Result]:
    """Keep dynamo from tracing `function`, since it fails on a search through live objects.

    Decorating with `torch.compiler.disable` would do the same, but would import dynamo, which takes seconds.
    """

    @wraps(function)
    def wrapper() -> Result:
        if torch.compiler.is_dynamo_compiling():
            return cast(Result, torch.compiler.disable(function)())
        return function()

    return wrapper


def live_storages(deadline: Deadline | None = None, known: Iterable[Node] = ()) -> list[torch.UntypedStorage]:
    """Each storage, once, of a tensor that Python holds or that its graphs have saved, on any device.

    A caller that has already read some nodes passes them as `known`, and they are not read again.
    """
    deadline = deadline or Deadline()
    found: dict[Address, torch.UntypedStorage] = {}
    seen = set(known)
    with undisturbed():
        # Start from tensors, not storages: a mapped file would count twice, and on torch 2.8 the
        # collector also lists storages that have been freed, which crash when they are read.
        pending = list(among(gc.get_objects(), family(torch.Tensor)))
        while pending and not deadline.passed():
            item = pending.pop()
            if type(item).__name__ == "FakeTensor":
                continue  # Left by torch.compile. It has no memory, and reading its graph runs operators.
            if is_tensor(item):
                storages = storages_of(item)
                if (gradient := gradient_of(item)) is not None:
                    storages += storages_of(gradient)
                for node in walk([graph_of(item)], seen):
                    pending += kept_by(node)
                    if deadline.passed():
                        break
            else:
                storages = [item] if has_memory(item) else []
            for storage in storages:
                enter(storage, found)
    return list(found.values())


def enter(storage: torch.UntypedStorage, found: dict[Address, torch.UntypedStorage]) -> Address:
    """Add `storage` to `found`. Of two that start at one address, as NumPy's can, the larger is kept."""
    address = storage.device, storage.data_ptr()
    other = found.setdefault(address, storage)
    if other is not storage and other.nbytes() < storage.nbytes():
        found[address] = storage
    return address


def kept_by(node: Node) -> list[torch.Tensor]:
    """The tensors that one node keeps alive: what it saved, its leaf, or what was put on its `ctx`."""
    if type(node).__name__ == "AccumulateGrad":
        return [node.variable]  # type: ignore[attr-defined]
    kept = [tensor for value in saved_values(node) for tensor in value.held]
    if issubclass(type(node), torch.autograd.function.FunctionCtx):
        kept += filter(is_tensor, vars(node).values())
    return kept


def among(objects: list[Any], kinds: set[int]) -> Iterator[Any]:
    """Yield the objects whose type is in a `family`. There can be millions, so this runs in C."""
    return compress(objects, map(kinds.__contains__, map(id, map(type, objects))))


def family(*kinds: type) -> set[int]:
    """The ids of these types and all their subclasses. Hashing a type itself could run its metaclass."""
    members = list(kinds)
    for kind in members:
        members += type.__subclasses__(kind)
    return set(map(id, members))

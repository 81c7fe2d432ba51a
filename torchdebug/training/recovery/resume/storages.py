"""Chooses the storages that move to the host, and brings them back."""

import gc
import os
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import islice

import torch
from torch import Tensor, UntypedStorage

from torchdebug._torch_private import unavailable
from torchdebug._torch_private.dispatch import without_overrides
from torchdebug._torch_private.pointers import MOVING, is_held_outside_python
from torchdebug._torch_private.sharing import base_of
from torchdebug._util.sizes import KIB, parse_size
from torchdebug.memory import host, moved
from torchdebug.memory.census import among, family
from torchdebug.memory.tracker import TrackingMeter
from torchdebug.recompute.saved import plain_storage
from torchdebug.training.state import RunState

STATE = "optimizer state"
OTHER = "activations or data"
GRADIENTS = "gradients"
WEIGHTS = "weights"
KINDS = (STATE, OTHER, GRADIENTS, WEIGHTS)
"""In the order in which they move."""

_LEAST_ON_CPU = 4 * KIB
_LEAST_ON_GPU = 64 * KIB
# The next operators are likely to want these, and a C++ extension may be holding their addresses.
_RECENT = 8


def storages_in(values: Iterable[object]) -> Iterator[UntypedStorage]:
    """Yield the storages of the plain tensors among an operator's arguments or results."""
    for value in values:
        if isinstance(value, Tensor):
            if (storage := plain_storage(value)) is not None:
                yield storage
        elif isinstance(value, list | tuple):
            yield from storages_in(value)


def _possibly_exported(tensors: list[Tensor], known: list[Tensor]) -> Iterator[Tensor]:
    """Yield the tensors that DLPack may have exported before the run. It exports none that need gradients.

    The `known` tensors, which are the weights, gradients and optimizer state, have other reasons to be held.
    """
    exempt = set(map(id, known))
    for tensor in tensors:
        if plain_storage(tensor) is None or tensor.requires_grad or id(base_of(tensor)) in exempt:
            continue
        if is_held_outside_python(tensor):
            yield tensor


class Storages:
    """Knows the storages that are worth moving, in the order of their last use.

    Autograd holds most of them where Python cannot see, so each is entered when an operator returns it.
    """

    def __init__(self, state: RunState) -> None:
        self.most_moved = 0
        self._state = state
        self._by_use: dict[int, weakref.ref[UntypedStorage]] = {}
        self._fixed: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._has_census = False

    @cached_property
    def allowance(self) -> int:
        """The most bytes that may move: `--host-limit`, or a rank's share of half the host's free memory."""
        if unavailable(MOVING):
            return 0
        if (limit := self._state.options.host_limit) is not None:
            return parse_size(limit, may_be_zero=True).of(host.capacity())
        free = host.capacity() - host.used_by_others() - host.resident_size() + moved.host_bytes()
        return max(0, free) // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def note_use(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages:
            if storage.nbytes() >= _LEAST_ON_CPU:
                key = id(storage)
                known = self._by_use.pop(key, None)
                self._by_use[key] = known or weakref.ref(storage, partial(self._by_use.pop, key))

    def never_move(self, storages: Iterable[UntypedStorage]) -> None:
        self._fixed.update(storages)

    def before_export(self, tensor: Tensor) -> None:
        """Another library is about to keep the tensor's address."""
        for storage in storages_in([tensor]):
            if id(storage) in moved.MOVED:
                self.move_back(storage)
            self.never_move([storage])

    def forget(self) -> None:
        """Call this when operators stop being watched, as the table goes out of date."""
        self._by_use.clear()
        self._has_census = False

    def idle(
        self, device: torch.device, in_use: Iterable[UntypedStorage]
    ) -> list[tuple[str, UntypedStorage]]:
        """Return what could move off `device`, each with its kind, starting with what is best moved."""
        kinds = self._kinds()
        least = _LEAST_ON_CPU if device.type == "cpu" else _LEAST_ON_GPU
        busy = {*map(id, in_use), *map(id, self._fixed)}
        recent = set(islice(reversed(self._by_use), _RECENT))
        found = {}
        for order, (key, reference) in enumerate(list(self._by_use.items())):
            storage = reference()
            if key in busy or storage is None or storage.device != device:
                continue
            if storage.nbytes() >= least and moved.is_movable(storage):
                kind = kinds.get(key, OTHER)
                # Move first what is needed last. Among activations that is the oldest, as backward runs in
                # reverse. The other kinds are used in a cycle, so there it is the one just used.
                order_in_kind = order if kind == OTHER else -order
                sort_key = (key in recent, KINDS.index(kind), order_in_kind)
                found[sort_key] = (kind, storage)
        return [found[sort_key] for sort_key in sorted(found)]

    def move_to_host(self, storage: UntypedStorage) -> None:
        moved.move_to_host(storage)
        self._recount(storage)

    def move_back(self, storage: UntypedStorage) -> None:
        moved.move_back(storage)
        self._recount(storage)

    def move_back_within(self, room: int) -> None:
        """Bring back as much as `room` allows, starting with what was least fit to move."""
        kinds = self._kinds()
        order = sorted(moved.moved_storages(), key=lambda each: -KINDS.index(kinds.get(id(each), OTHER)))
        for storage in order:
            if storage.nbytes() <= room:
                try:
                    self.move_back(storage)
                except RuntimeError:  # Out of memory after all, or a broken device.
                    return
                room -= storage.nbytes()

    def take_census(self) -> None:
        """Add the tensors that were made before operators were watched. They count as the oldest."""
        if self._has_census:
            return
        self._has_census = True
        newer = list(self._by_use)
        known = [each for tensors in self._tensors_by_kind().values() for each in tensors]
        with without_overrides():
            everything = list(among(gc.get_objects(), family(Tensor)))
            self.note_use(storages_in(everything))
            self.never_move(storages_in(_possibly_exported(everything, known)))
        self.note_use(storages_in(known))
        # Put those that were in the table already back at its newest end.
        self._by_use.update({key: self._by_use.pop(key) for key in newer if key in self._by_use})

    def _kinds(self) -> dict[int, str]:
        by_kind = self._tensors_by_kind()
        return {id(storage): kind for kind in by_kind for storage in storages_in(by_kind[kind])}

    def _tensors_by_kind(self) -> dict[str, list[Tensor]]:
        weights, gradients, state = self._state.models.tensors()
        return {STATE: state, GRADIENTS: gradients, WEIGHTS: weights}

    def _recount(self, storage: UntypedStorage) -> None:
        meter = self._state.monitor.meter
        if isinstance(meter, TrackingMeter) and storage.device == meter.device:
            meter.count(storage)

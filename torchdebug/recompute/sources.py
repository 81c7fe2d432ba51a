"""Cuts a checkpoint scope into segments, and tracks whether each tensor is recomputed or stored."""

import weakref
from collections import deque
from collections.abc import Iterator
from functools import partial

from torch import Tensor, UntypedStorage

from torchdebug._torch_private.sharing import (
    can_detect_writes,
    disarm_write_detector,
    is_in_use,
    is_unwritten,
    strong,
    version,
)
from torchdebug.recompute.kept import SMALL_INPUT, Input, Span, span_of
from torchdebug.recompute.recipes import Value
from torchdebug.recompute.saved import Slot

# A cut stores what is live, so it has to drop this many times as much.
_DROPPED_PER_LIVE = 8
# Work of which autograd saves nothing, such as a frozen backbone, is not worth replaying.
_UNSAVED_PER_LIVE = 32
# What has lived through this many results, such as a key-value cache, is there whether we cut or not.
_RECENT = 32


class SourceTable:
    """Maps each storage that a scope meets to the source from which a replay gets its bytes.

    That is a `Value` while its recipe is valid and in the current segment, and otherwise an `Input`.
    """

    def __init__(self) -> None:
        self.segmenter = Segmenter()
        self.slots: dict[int, Slot] = {}
        """By the id of their storage: the scope's results that replaying would still reproduce."""
        self.inputs: dict[tuple[int, Span], weakref.ref[Input]] = {}
        self.saved_inputs: set[int] = set()
        """The ids of the storages that autograd saved and the scope did not make."""
        self.saved_slots: list[weakref.ref[Slot]] = []

    def follow(self, value: Value, storage: UntypedStorage) -> Slot:
        key = id(storage)
        slot = self.slots[key] = Slot(value, weakref.ref(storage, partial(self.slots.pop, key)))
        self.segmenter.made(slot)
        return slot

    def release(self, slot: Slot, storage: UntypedStorage) -> None:
        """Stop following a storage: from now on it is like one from outside the scope."""
        del self.slots[id(storage)]
        disarm_write_detector(storage)
        slot.pin(storage)
        if slot.is_saved:
            self.segmenter.spared -= slot.nbytes

    def live_slots(self) -> Iterator[tuple[Slot, UntypedStorage]]:
        for slot in list(self.slots.values()):
            if (storage := strong(slot.reference)) is not None:
                yield slot, storage

    def current(self, tensor: Tensor, storage: UntypedStorage) -> Slot | None:
        """Return the storage's slot if this segment can recompute it. Otherwise it is stored from now on."""
        if (slot := self.slots.get(id(storage))) is None:
            return None
        value = slot.value
        is_untouched = is_unwritten(tensor) or not can_detect_writes(tensor)
        if is_untouched and value is not None and value.segment is self.segmenter.segment:
            return slot
        self.release(slot, storage)
        if is_untouched and value is not None:
            value.stored = self._new_input(tensor, storage, (0, slot.nbytes))
            value.operation = None
            self.segmenter.stored += slot.nbytes
            if not slot.is_saved:  # If it is, `release` has counted it.
                self.segmenter.spared -= slot.nbytes
        return None

    def source(self, tensor: Tensor, storage: UntypedStorage) -> Value | Input:
        slot = self.current(tensor, storage)
        if slot is not None and slot.value is not None:
            slot.value.readers += 1
            return slot.value
        key = id(storage)
        span = span_of(tensor, storage)
        reference = self.inputs.get((key, span)) or self.inputs.get((key, (0, storage.nbytes())))
        known = reference and reference()
        if known and known.storage is storage and known.version == version(tensor):
            return known
        held = self._new_input(tensor, storage, span)
        if held.is_data and held.nbytes > SMALL_INPUT and self.may_change(storage):
            held.credit = held.nbytes
        return held

    def may_change(self, storage: UntypedStorage) -> bool:
        """Return whether plain autograd would let an input be written before backward."""
        is_shared_with_numpy = not storage.resizable()  # Autograd notices no write through NumPy.
        return is_shared_with_numpy or id(storage) not in self.saved_inputs

    def _new_input(self, tensor: Tensor, storage: UntypedStorage, span: Span) -> Input:
        held = Input(tensor, storage, span)
        self.inputs[id(storage), span] = weakref.ref(held)
        return held


class Segmenter:
    """Divides a scope into segments, which backward replays one at a time.

    Uncut, a scope would save nothing, as backward would recompute all of it at once. A cut stores the tensors
    that are live across it, so it is made where few are. That finds the ends of any model's blocks.
    """

    def __init__(self) -> None:
        self.segment = object()
        self.stored = 0
        """Bytes stored at earlier cuts. A segment must drop more, so memory grows with sqrt(depth)."""
        self.dropped = 0
        """Bytes of this segment that autograd saved, and that will be recomputed."""
        self.spared = 0
        """Bytes dropped in all segments, less those stored."""
        self.unsaved = 0
        """Bytes made since autograd last saved anything."""
        self.recent: deque[Slot] = deque(maxlen=_RECENT)

    def made(self, slot: Slot) -> None:
        self.recent.append(slot)
        self.unsaved += slot.nbytes

    def saved(self, slot: Slot) -> None:
        self.dropped += slot.nbytes
        self.spared += slot.nbytes
        self.unsaved = 0

    def is_due(self) -> bool:
        """Return whether the live results, which a cut would store, are small beside what it gains."""
        affordable = self.dropped // _DROPPED_PER_LIVE if self.dropped > self.stored else 0
        affordable = max(affordable, self.unsaved // _UNSAVED_PER_LIVE)
        if not self.recent or affordable < self.recent[-1].nbytes:
            return False
        for slot in reversed(self.recent):
            if slot.reference() is not None and slot.value is not None and _is_live(slot):
                affordable -= slot.nbytes
                if affordable < 0:
                    return False
        return True

    def cut(self) -> None:
        """Nothing is stored yet: a value is stored when a later segment reads it."""
        self.segment = object()
        self.dropped = 0
        self.unsaved = 0
        self.recent.clear()


def _is_live(slot: Slot) -> bool:
    """Return whether a tensor uses the storage. One that only a planner keeps does not count."""
    storage = strong(slot.reference)
    return storage is not None and is_in_use(storage)

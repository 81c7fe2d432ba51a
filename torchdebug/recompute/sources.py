"""Where each tensor that a scope meets comes from: a recipe of the current segment, or a stored input."""

import weakref
from collections.abc import Iterator
from functools import partial

from torch import Tensor, UntypedStorage

from torchdebug._torch_private.sharing import (
    can_detect_writes,
    disarm_write_detector,
    is_unwritten,
    strong,
    version,
)
from torchdebug.recompute.changes import SMALL_INPUT
from torchdebug.recompute.kept import Input, Span, is_shared_with_numpy, span_of
from torchdebug.recompute.recipes import Value
from torchdebug.recompute.saved import Slot
from torchdebug.recompute.segments import Segmenter


class SourceTable:
    """Maps each storage that a scope meets to the source from which a replay gets its bytes.

    That is a `Value` while its recipe is valid and in the current segment, and otherwise an `Input`.
    """

    def __init__(self) -> None:
        self.segmenter = Segmenter()
        self.slots: dict[int, Slot] = {}
        """By the id of their storage: those whose recipe tells what the storage holds."""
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
        self.segmenter.spared -= slot.nbytes * slot.is_saved

    def live_slots(self) -> Iterator[tuple[Slot, UntypedStorage]]:
        for slot in list(self.slots.values()):
            if (storage := strong(slot.reference)) is not None:
                yield slot, storage

    def current(self, tensor: Tensor, storage: UntypedStorage) -> Slot | None:
        """The slot, if this segment may rely on its recipe. If not, the storage is stored from here on."""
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
            self.segmenter.spared -= slot.nbytes * (not slot.is_saved)
        return None

    def source(self, tensor: Tensor, storage: UntypedStorage) -> Value | Input:
        if (slot := self.current(tensor, storage)) is not None and (value := slot.value) is not None:
            value.readers += 1
            return value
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
        return id(storage) not in self.saved_inputs or is_shared_with_numpy(storage)

    def _new_input(self, tensor: Tensor, storage: UntypedStorage, span: Span) -> Input:
        held = Input(tensor, storage, span)
        self.inputs[id(storage), span] = weakref.ref(held)
        return held

"""Where a scope cuts itself. One uncut scope saves nothing, as backward would recompute all of it at once."""

from collections import deque

from torchdebug._torch_private.sharing import is_in_use, strong
from torchdebug.recompute.saved import Slot

# A cut stores what is live, so it has to drop this many times as much.
_DROPPED_PER_LIVE = 8
# Work of which autograd saves nothing, such as a frozen backbone, is not worth replaying.
_UNSAVED_PER_LIVE = 32
# What has lived through this many results, such as a key-value cache, is there whether we cut or not.
_RECENT = 32


class Segmenter:
    """Divides a scope into segments, which backward replays one at a time.

    A cut stores the tensors that are live across it. So it cuts where little is live, which finds the ends
    of a model's blocks with no knowledge of the model.
    """

    def __init__(self) -> None:
        self.segment = object()
        self.stored = 0
        """Bytes stored at earlier cuts. A segment must drop more, so memory grows as the depth's root."""
        self.dropped = 0
        self.spared = 0
        """Bytes dropped in all segments, less those stored."""
        self.unsaved = 0
        self.recent: deque[Slot] = deque(maxlen=_RECENT)

    def made(self, slot: Slot) -> None:
        self.recent.append(slot)
        self.unsaved += slot.nbytes

    def saved(self, slot: Slot) -> None:
        self.dropped += slot.nbytes
        self.spared += slot.nbytes
        self.unsaved = 0

    def is_due(self) -> bool:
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
    """A planner may hold a storage that the model has long let go of."""
    storage = strong(slot.reference)
    return storage is not None and is_in_use(storage)

"""`--checkpoint fit`: keep as much as the budget allows, and drop what is cheapest to make again.

The plan is made as the forward pass runs. Everything is kept until memory nears the budget; then results of
finished segments go, the cheapest per byte and the oldest first. The segment under way stays whole, which
holds just the room that backward will need for it, and leaves the tail of the pass with nothing to recompute.

Costs come from shapes, so planning never waits for the device and the same step gets the same plan. What the
loss and backward take is learnt from the step before. A GPU's budget leaves out other processes, cache that
cannot be returned, and a share for gaps.
"""

import heapq
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, UntypedStorage

from torchdebug.recompute.costs import cost_of
from torchdebug.recompute.masks import is_mask, route_through_bits
from torchdebug.recompute.policy import Policy
from torchdebug.recompute.profiles import Call, MemoryProfile, MemoryProfileCache
from torchdebug.recompute.recipes import Operation, OutputPosition, Read, Value
from torchdebug.recompute.saved import Slot

# In cost per byte. An element-wise operation comes to 2 or 3; a costly result is kept even if not saved.
_COSTLY = 6
# Until a step has shown better: backward holds about this many tensors of the largest size at once.
_TEMPORARIES = 4
# For buffers inside operations, and for a plan that differs from the one that was measured.
_SLACK = 0.03
# What chunks spare is an estimate, and whole logits leave large gaps.
_LOSS_MARGIN = 1.25
_MOST_CALLS = 64

_order = itertools.count()
_Entry = tuple[float, int, "weakref.ref[Value]", "weakref.ref[Slot]"]


@dataclass
class _Pass:
    """From the first scope after a backward to the end of the next one."""

    start: int
    budget: int
    calls: set[Call] = field(default_factory=set)
    reserve: int = 0
    is_new: bool = False
    """No step has shown what these shapes take after the forward pass."""
    is_tight: bool = False
    chunks_loss: bool = False
    gave_up: bool = False
    largest: int = 0
    high: int | None = None
    headroom: int = 0
    """What may be made before memory needs another look."""
    dropped: int = 0
    extras: int = 0
    finished: list[_Entry] = field(default_factory=list)
    current: list[_Entry] = field(default_factory=list)


class Planner(Policy):
    """The policy of `fit`: it keeps results while there is room, and learns from each step's peak."""

    def __init__(
        self, allocated: Callable[[], int], budget: Callable[[int], int], avoid_gaps: Callable[[], object]
    ) -> None:
        """`budget` is told the size of the largest result, once it is known that the pass will be tight.

        `avoid_gaps` is called when a first pass nears the budget, before its largest tensors are made.
        """
        super().__init__()
        self._allocated = allocated
        self._budget = budget
        self._avoid_gaps = avoid_gaps
        self._profiles = MemoryProfileCache()
        self._pass: _Pass | None = None

    def wants_scope(self, call: Call, gradients: Callable[[], int]) -> bool:
        """False if the call is known to fit as it is. `gradients` gives the bytes that backward will add."""
        if (now := self._pass) is None:
            now = self._pass = _Pass(start := self._allocated(), self._budget_from(start, 0))
        if len(now.calls) < _MOST_CALLS:
            now.calls.add(call)
        now.headroom = 0
        if (profile := self._profiles.about(call)) is None:
            now.is_new = True
            now.chunks_loss = True
            now.reserve += gradients()
            return True
        # Room is made before an operation, when the size of its result is not yet known.
        now.reserve = max(now.reserve, profile.overshoot, profile.largest)
        now.chunks_loss |= now.start + profile.need + _LOSS_MARGIN * profile.spared_in_loss > now.budget
        if not now.is_tight and now.start + profile.need > now.budget:
            now.is_tight, now.budget = True, self._budget_from(now.start, profile.largest)
        if not (now.is_tight or now.is_new):
            now.largest = max(now.largest, profile.largest)
        return now.is_tight or now.is_new

    @property
    def chunks_loss(self) -> bool:
        """Whether the pass needs its loss computed by chunks, which costs less than any recomputing."""
        return self._pass is not None and self._pass.chunks_loss

    @property
    def is_learning(self) -> bool:
        """Whether the pass has shapes that no step has shown, so that its peak has to be measured."""
        return self._pass is not None and self._pass.is_new

    def learn(self, peak: int, spared_in_loss: int) -> None:
        """Backward has ended, and `peak` was the most in use since the forward pass began."""
        if (now := self._pass) is not None:
            overshoot = now.reserve if now.high is None else max(0, peak - now.high)
            need = peak - now.start + now.dropped - now.extras
            profile = MemoryProfile(need, overshoot, now.largest, spared_in_loss)
            for call in now.calls:
                self._profiles.add(call, profile)
        self.forget_pass()

    def forget_pass(self) -> None:
        self._pass = None

    def before(self, operation: Operation | None) -> None:
        # Asking a GPU's allocator takes longer than recording an operation.
        if operation is None or (self._pass is not None and self._pass.headroom <= 0):
            self._make_room()

    def made(self, operation: Operation, position: OutputPosition, slot: Slot, tensor: Tensor) -> None:
        now = self._pass
        value = slot.value
        assert now is not None and value is not None
        now.headroom -= slot.nbytes + _TEMPORARIES * max(0, slot.nbytes - now.largest) * now.is_new
        now.largest = max(now.largest, slot.nbytes)
        value.cost = cost_of(operation, tensor)
        if isinstance(position, Read) and isinstance(position.source, Value):
            value.cost += position.source.cost  # The result that it overwrote has to be made first.
        if slot.is_saved:
            self._keep(value, tensor.untyped_storage(), slot)
        elif now.is_tight and value.cost >= _COSTLY * slot.nbytes:
            if is_mask(operation, slot, tensor):
                self._keep(*route_through_bits(slot, value, tensor), slot)
            else:
                self._keep(value, tensor.untyped_storage(), slot)

    def saved(self, slot: Slot, storage: UntypedStorage) -> None:
        if slot.value is not None and slot.value.storage is None:
            self._keep(slot.value, storage, slot)

    def cut(self) -> None:
        if (now := self._pass) is not None:
            for entry in now.current:
                heapq.heappush(now.finished, entry)
            now.current.clear()
            now.headroom = 0

    def closed(self, outputs: int, dropped: int) -> None:
        if (now := self._pass) is not None:
            now.largest = max(now.largest, outputs if now.is_new else 0)
            self.cut()
            self._make_room()
            now.extras = sum(
                value.nbytes for value, is_saved in map(_open, now.finished) if value and not is_saved
            )
            self.spared = max(0, now.dropped - now.extras)

    def _budget_from(self, start: int, largest: int) -> int:
        budget = self._budget(largest)
        return budget - int(_SLACK * max(0, budget - start))

    def _keep(self, value: Value, storage: UntypedStorage, slot: Slot) -> None:
        assert self._pass is not None
        value.storage = storage
        worth = value.cost / value.nbytes
        entry = (worth if worth >= _COSTLY else 0, next(_order), weakref.ref(value), weakref.ref(slot))
        self._pass.current.append(entry)

    def _make_room(self) -> None:
        if (now := self._pass) is None:
            return
        level = self._allocated()
        ceiling = now.budget - now.reserve
        if now.is_new:
            # The loss could take anything. Past half of the room, hold as little as `all` does and find out.
            ceiling -= _TEMPORARIES * now.largest
            if not now.gave_up and level > min(ceiling, (now.start + now.budget) // 2):
                now.gave_up = True
                self._avoid_gaps()
        while now.finished and (now.gave_up or level > ceiling):
            self._drop(now, heapq.heappop(now.finished))
            level = self._allocated()
        while now.current and level > ceiling:
            self._drop(now, now.current.pop(0))
            level = self._allocated()
        now.high = max(now.high or 0, level)
        now.headroom = (ceiling - level) // 2

    def _drop(self, now: _Pass, entry: _Entry) -> None:
        value, is_saved = _open(entry)
        if value is not None:
            value.storage = None
            now.dropped += value.nbytes * is_saved


def _open(entry: _Entry) -> tuple[Value | None, bool]:
    """The value if it is still kept, and whether autograd saved it."""
    value = entry[2]()
    slot = entry[3]()
    if value is None or value.storage is None or value.operation is None:
        return None, False
    return value, slot is not None and slot.is_saved and slot.value is value

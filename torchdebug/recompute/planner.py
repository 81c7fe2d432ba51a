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
import math
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from torchdebug._torch_private.operators import PRODUCTS
from torchdebug.recompute.masks import is_mask, route_through_bits
from torchdebug.recompute.policy import Policy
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
_MOST_PROFILES = 256
# Arithmetic that the hardware does in the time that it moves one byte.
_CPU_FLOPS_PER_BYTE = 8
_DEVICE_FLOPS_PER_BYTE = 32
# The CPU's generator is serial, and slower than a matrix product.
_CPU_BYTES_PER_RANDOM_NUMBER = 64

_order = itertools.count()
_Entry = tuple[float, int, "weakref.ref[Value]", "weakref.ref[Slot]"]
"""A kept result, which sorts by its cost per byte and then by its age."""


class CallShape(NamedTuple):
    """What the memory of a module's call depends on."""

    kind: Hashable  # What must be equal for two calls to be alike.
    sizes: tuple[int, ...]  # The dimensions of its tensor arguments.

    def covers(self, other: "CallShape") -> bool:
        if self.kind != other.kind or len(self.sizes) != len(other.sizes):
            return False
        return all(ours >= theirs for ours, theirs in zip(self.sizes, other.sizes, strict=True))


class _Profile(NamedTuple):
    """The bytes that a call took in an earlier step."""

    need: int  # For forward and backward, when nothing is recomputed.
    overshoot: int  # How far the loss, gradients and temporaries took the peak above what the planner saw.
    largest: int  # Its largest result.
    spared_in_loss: int  # What it would need besides, if its loss were not computed by chunks.


@dataclass
class _Pass:
    """The plan's state, in bytes, from the first scope after a backward to the end of the next backward."""

    start: int  # In use at its start.
    budget: int
    calls: set[CallShape] = field(default_factory=set)
    reserve: int = 0  # Left free for the loss and backward.
    is_new: bool = False  # No earlier step has shown what these shapes take.
    is_tight: bool = False  # It is known not to fit without recomputing.
    chunks_loss: bool = False
    gave_up: bool = False  # It keeps nothing of finished segments, like `all`.
    largest: int = 0  # Its largest result.
    high: int | None = None  # The most that was seen in use.
    headroom: int = 0  # What may be made before memory needs another look.
    dropped: int = 0  # Saved by autograd, and not kept.
    extras: int = 0  # Kept, and not saved by autograd.
    finished: list[_Entry] = field(default_factory=list)  # A heap of what finished segments have kept.
    current: list[_Entry] = field(default_factory=list)  # What the segment under way has kept.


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
        self._profiles: dict[CallShape, _Profile] = {}
        self._pass: _Pass | None = None

    def wants_scope(self, call: CallShape, gradients: Callable[[], int]) -> bool:
        """False if the call is known to fit as it is. `gradients` gives the bytes that backward will add."""
        if self._pass is None:
            start = self._allocated()
            self._pass = _Pass(start, self._budget_from(start, 0))
        now = self._pass
        if len(now.calls) < _MOST_CALLS:
            now.calls.add(call)
        now.headroom = 0
        if (profile := self._profile_for(call)) is None:
            now.is_new = True
            now.chunks_loss = True
            now.reserve += gradients()
            return True
        # Room is made before an operation, when the size of its result is not yet known.
        now.reserve = max(now.reserve, profile.overshoot, profile.largest)
        now.chunks_loss |= now.start + profile.need + _LOSS_MARGIN * profile.spared_in_loss > now.budget
        if not now.is_tight and now.start + profile.need > now.budget:
            now.is_tight = True
            now.budget = self._budget_from(now.start, profile.largest)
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
            profile = _Profile(need, overshoot, now.largest, spared_in_loss)
            for call in now.calls:
                self._profiles.pop(call, None)  # So that it becomes the newest.
                self._profiles[call] = profile
                if len(self._profiles) > _MOST_PROFILES:
                    del self._profiles[next(iter(self._profiles))]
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
        now.headroom -= slot.nbytes
        if now.is_new and slot.nbytes > now.largest:
            now.headroom -= _TEMPORARIES * (slot.nbytes - now.largest)
        now.largest = max(now.largest, slot.nbytes)
        value.cost = _cost_of(operation, tensor)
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
            if now.is_new:
                now.largest = max(now.largest, outputs)
            self.cut()
            self._make_room()
            kept = map(_resolve, now.finished)
            now.extras = sum(value.nbytes for value, is_saved in kept if value and not is_saved)
            self.spared = max(0, now.dropped - now.extras)

    def _profile_for(self, call: CallShape) -> _Profile | None:
        """Return the call's own profile, or the smallest of a call that was no smaller in any dimension."""
        if call in self._profiles:
            return self._profiles[call]
        larger = [profile for other, profile in self._profiles.items() if other.covers(call)]
        return min(larger, key=lambda profile: profile.need, default=None)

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
        value, is_saved = _resolve(entry)
        if value is not None:
            value.storage = None
            if is_saved:
                now.dropped += value.nbytes


def _resolve(entry: _Entry) -> tuple[Value | None, bool]:
    """The value if it is still kept, and whether autograd saved it."""
    _, _, weak_value, weak_slot = entry
    value = weak_value()
    slot = weak_slot()
    if value is None or value.storage is None or value.operation is None:
        return None, False
    return value, slot is not None and slot.is_saved and slot.value is value


def _cost_of(operation: Operation, result: Tensor) -> float:
    """Estimate what the operation costs to run again, in bytes of memory traffic."""
    shapes = [read.geometry[1] for read in operation.reads]
    traffic = result.nbytes + sum(math.prod(shape) for shape in shapes) * result.itemsize
    name = operation.operator.name
    terms = 0  # How many multiply-adds go into each element of the result.
    if name in PRODUCTS:
        terms = shapes[-1][-2]
    elif name == "convolution":
        terms = math.prod(shapes[1][1:])
    elif "attention" in name and len(shapes) > 2:
        terms = 2 * shapes[1][-2]
    elif "rnn" in name:
        terms = 8 * result.shape[-1]
    elif operation.random is not None and result.is_cpu:
        traffic += _CPU_BYTES_PER_RANDOM_NUMBER * result.numel()
    flops_per_byte = _CPU_FLOPS_PER_BYTE if result.is_cpu else _DEVICE_FLOPS_PER_BYTE
    return traffic + 2 * terms * result.numel() / flops_per_byte

"""The memory of a *stretch* (a forward with its backward, or an update), by kind, after each operator."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from torchdebug.logits.patches import LogitsSize
from torchdebug.reports.timeline import ACTIVATIONS, GRADIENTS, KINDS, LOGITS, OTHER, STATE, WEIGHTS, Moment
from torchdebug.training.observers.node_owners import NodeOwners
from torchdebug.training.observers.profile.allocations import AllocationLog, Block, Tag

Levels = NDArray[np.int64]
"""A number of bytes for each time in a log."""

_MOMENTS_A_PHASE = 100
_LEAST_CHUNKED_PRODUCTS = 3
_KINDS_BY_TAG = {
    Tag.INPUT: OTHER,
    Tag.OLD_OUTPUT: LOGITS,
    Tag.OLD_GRADIENT: GRADIENTS,
    Tag.NEW_GRADIENT: GRADIENTS,
    Tag.NEW_STATE: STATE,
    Tag.CACHE: ACTIVATIONS,
}


@dataclass
class Landmarks:
    """The times in a log that divide it into modules, and into forward, loss and backward."""

    by_time: list[tuple[int, str | None]] = field(default_factory=lambda: [(0, None)])
    """Each time at which the innermost running module changed, and that module's name."""
    owners: NodeOwners[str | None] = field(default_factory=NodeOwners)
    head_start: int = 0
    """When the head, the last layer with weights, was called. From then on, tensors are logits and loss."""
    head_end: int = 0
    head_end_node: int = 0
    backward: int | None = None
    failed_in_loss: bool = False
    depth: int = 0
    """How many calls have not returned. It stays above 0 after a failure in forward."""


class Stretch:
    """An `AllocationLog` that has been added up. It is plain numbers, and holds no tensor."""

    def __init__(
        self, log: AllocationLog, resting: dict[str, int], trained: int, landmarks: Landmarks | None
    ) -> None:
        """`resting` is what was in use throughout, and `trained` the bytes of the trainable weights.

        An update has no landmarks.
        """
        self.trained = trained
        self.blocks = log.blocks
        self.length = log.time + 1
        self.landmarks = landmarks
        self.backward_start = None if landmarks is None else landmarks.backward
        self._nodes = log.nodes
        self.phases = self._phases()
        loss_start, loss_end = self.phases.get("loss", (0, 0))
        kinds = {block: self._kind(block, loss_end) for block in self.blocks}
        self.levels = {
            kind: self.level_of(block for block in self.blocks if kinds[block] == kind) + resting.get(kind, 0)
            for kind in KINDS
        }
        scaling = [each for each in self.blocks if kinds[each] in (ACTIVATIONS, LOGITS)]
        scaling += self.tagged(Tag.INPUT)
        self.scaling = self.level_of(scaling)
        """The bytes that grow in proportion to the batch."""
        self.activations = [block for block in self.blocks if kinds[block] == ACTIVATIONS]
        self.logits = [block for block in self.blocks if kinds[block] == LOGITS]
        products_in_loss = [time for time in log.products if time >= loss_start]
        self.has_chunked_head = loss_end > 0 and len(products_in_loss) >= _LEAST_CHUNKED_PRODUCTS
        """Whether the model's own loss computes the logits piece by piece, as TRL's does."""

    @property
    def total(self) -> Levels:
        return np.sum(list(self.levels.values()), axis=0)  # type: ignore[no-any-return]

    @property
    def peak(self) -> int:
        return int(self.total.max())

    def tagged(self, tag: Tag) -> list[Block]:
        return [block for block in self.blocks if block.tag == tag]

    def level_of(self, blocks: Iterable[Block]) -> Levels:
        """Return how many bytes of these blocks were allocated at each time."""
        changes = np.zeros(self.length + 1, np.int64)
        for block in blocks:
            changes[max(block.born, 0)] += block.nbytes
            changes[min(block.died, self.length)] -= block.nbytes
        return changes.cumsum()[:-1]

    def chunks(self, logits: LogitsSize) -> Levels:
        """Return the bytes of the temporaries of torchdebug's loss by chunks, at each time."""
        return self.level_of(each for each in self.logits if each.nbytes < logits.stored)

    def backward_of_loss(self) -> slice:
        """Return the times from the start of backward until it reaches the head. There is at least one."""
        start = min(self.backward_start or 0, self.length - 1)
        _, end = self.phases.get("loss", (0, self.length))
        return slice(start, max(end, start + 1))

    def match_peak(self, measured: int) -> None:
        """Correct the peak to the allocator's. The log misses operators' own buffers, and some frees."""
        at = int(self.total.argmax())
        extra = measured - self.peak
        if extra < 0:
            self.levels[OTHER] = np.maximum(self.levels[OTHER] + extra, 0)
        elif self.landmarks is None:
            self.levels[OTHER][at] += extra
        else:
            self.levels[LOGITS if self.phase_at(at) == "loss" else ACTIVATIONS][at] += extra
            self.scaling[at] += extra

    def phase_at(self, time: int) -> str:
        return next(name for name, (start, end) in self.phases.items() if start <= time < end)

    def module_at(self, time: int) -> str | None:
        phase = self.phase_at(time)
        if self.landmarks is None or phase == "loss":
            return None
        if phase == "forward":
            changes = self.landmarks.by_time
            _, module = changes[bisect.bisect_right(changes, time, key=lambda entry: entry[0]) - 1]
            return module
        # In backward it is the module whose forward made the node that is running.
        index = bisect.bisect_right(self._nodes, time, key=lambda entry: entry[0]) - 1
        node = self._nodes[max(0, index)][1] if self._nodes else 0
        return self.landmarks.owners.owner_of(node)

    def moments(self) -> list[Moment]:
        """Return the highest moment of each short run of operators, and the last moment of all."""
        total = self.total
        moments = []
        for name, (start, end) in self.phases.items():
            bounds = np.unique(np.linspace(start, end, _MOMENTS_A_PHASE + 1, dtype=int))
            times = [first + int(total[first:last].argmax()) for first, last in pairwise(bounds)]
            if end == self.length and times[-1] != end - 1:
                times.append(end - 1)
            moments += [Moment(name, tuple(int(self.levels[kind][time]) for kind in KINDS)) for time in times]
        return moments

    def _phases(self) -> dict[str, tuple[int, int]]:
        """Return the start and the end of each phase. The loss lasts until backward reaches the head."""
        marks = self.landmarks
        if marks is None:
            return {"update": (0, self.length)}
        failed_in_forward = marks.depth > 0 and not marks.failed_in_loss
        loss_start = self.length if failed_in_forward else marks.head_end
        loss_end = next((time for time, node in self._nodes if node < marks.head_end_node), self.length)
        bounds = pairwise((0, loss_start, loss_end, self.length))
        spans = zip(("forward", "loss", "backward"), bounds, strict=True)
        return {name: (start, end) for name, (start, end) in spans if start < end}

    def _kind(self, block: Block, loss_end: int) -> str:
        if block.tag in _KINDS_BY_TAG:
            return _KINDS_BY_TAG[block.tag]
        if (marks := self.landmarks) is None:
            return OTHER
        if block.is_like_weight:
            is_gradient = marks.backward is not None and block.born >= marks.backward
            return GRADIENTS if is_gradient else WEIGHTS
        return LOGITS if marks.head_start <= block.born < loss_end else ACTIVATIONS


@dataclass
class ProfiledStep:
    """A profiled step: its highest forward and backward, and its highest update."""

    number: int
    forward: Stretch | None = None
    update: Stretch | None = None
    passes: int = 0
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    rows: int = 0
    unprofiled_peak: int = 0
    """The step's peak, if it lay outside the stretches, as a frozen teacher's may."""
    logits: LogitsSize | None = None
    """The size of the logits, if their loss goes by chunks once they are large."""
    wanted: int | None = None
    """The bytes that the step failed to allocate, if it ran out of memory."""

    @property
    def stretches(self) -> list[Stretch]:
        return [each for each in (self.forward, self.update) if each is not None]

    @property
    def peak(self) -> int:
        return max((each.peak for each in self.stretches), default=0)

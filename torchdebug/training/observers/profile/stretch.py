"""The memory of one forward and backward, or of one update, by kind and operator by operator."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from torchdebug.reports.timeline import ACTIVATIONS, GRADIENTS, KINDS, LOGITS, OTHER, STATE, WEIGHTS, Moment
from torchdebug.training.observers.profile.allocations import AllocationLog, Block

Levels = NDArray[np.int64]

# What a block is known to be.
INPUT = "input"
OUTPUT = "output"
CACHE = "key-value cache"
OLD_OUTPUT = "last step's output"
OLD_GRADIENT = "last step's gradient"
NEW_GRADIENT = "new gradient"
NEW_STATE = "new optimizer state"

_MOMENTS_A_PHASE = 100
_KINDS_BY_TAG = {
    INPUT: OTHER,
    OLD_OUTPUT: LOGITS,
    OLD_GRADIENT: GRADIENTS,
    NEW_GRADIENT: GRADIENTS,
    NEW_STATE: STATE,
    CACHE: ACTIVATIONS,
}


@dataclass
class Landmarks:
    """Times in a log, and which module was running from each time and each autograd node on."""

    by_time: list[tuple[int, int, str | None]] = field(default_factory=lambda: [(0, 0, None)])
    head_start: int = 0
    """When the last layer with weights was called. What is allocated from then on is logits and loss."""
    head_end: int = 0
    head_end_node: int = 0
    backward: int | None = None
    failed_in_loss: bool = False
    depth: int = 0
    """Of the calls that have not returned. After a failure in forward, no loss has begun."""


class Stretch:
    """A log that has been added up. It is plain numbers, and holds no tensor."""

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
        self._nodes = log.nodes
        self.phases = self._phases()
        loss_end = self.phases.get("loss", (0, 0))[1]
        kinds = {block: self._kind(block, loss_end) for block in self.blocks}
        self.levels = {
            kind: self.level_of(block for block in self.blocks if kinds[block] == kind) + resting.get(kind, 0)
            for kind in KINDS
        }
        scaling = [each for each in self.blocks if kinds[each] in (ACTIVATIONS, LOGITS) or each.tag == INPUT]
        self.scaling = self.level_of(scaling)
        """What grows in proportion to the batch."""
        self.largest_scaling_block = max((each.nbytes for each in scaling), default=0)
        self.activations = [block for block in self.blocks if kinds[block] == ACTIVATIONS]

    @property
    def total(self) -> Levels:
        return np.sum(list(self.levels.values()), axis=0)  # type: ignore[no-any-return]

    @property
    def peak(self) -> int:
        return int(self.total.max())

    def level_of(self, blocks: Iterable[Block]) -> Levels:
        changes = np.zeros(self.length + 1, np.int64)
        for block in blocks:
            changes[max(block.born, 0)] += block.nbytes
            changes[min(block.died, self.length)] -= block.nbytes
        return changes.cumsum()[:-1]

    def match(self, measured: int) -> None:
        """Make the peak the allocator's, which also saw operators' own buffers and older tensors' ends."""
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
        if self.landmarks is None or (phase := self.phase_at(time)) == "loss":
            return None
        marks = self.landmarks.by_time
        if phase == "forward":
            return marks[bisect.bisect_right(marks, time, key=lambda mark: mark[0]) - 1][2]
        node = (
            self._nodes[max(0, bisect.bisect_right(self._nodes, (time, 2**64)) - 1)][1] if self._nodes else 0
        )
        return marks[bisect.bisect_right(marks, node, key=lambda mark: mark[1]) - 1][2]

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
        if (marks := self.landmarks) is None:
            return {"update": (0, self.length)}
        layers = (time for time, node in self._nodes if node < marks.head_end_node)
        bounds = (
            0,
            self.length if marks.depth and not marks.failed_in_loss else marks.head_end,
            next(layers, self.length),
            self.length,
        )
        spans = zip(("forward", "loss", "backward"), pairwise(bounds), strict=True)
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
    whole_logits: int = 0
    wanted: int | None = None
    """What the operator that failed asked for."""

    @property
    def stretches(self) -> list[Stretch]:
        return [each for each in (self.forward, self.update) if each is not None]

    @property
    def peak(self) -> int:
        return max((each.peak for each in self.stretches), default=0)

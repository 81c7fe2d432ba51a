"""The state at the start of a retry unit, and going back to it.

Invariants:

- Every piece of state that the unit can reach by name is either restored by `roll_back`, or watched so that
  `why_not_restorable` names it once it has changed. Where it is unclear whether it has, the answer is a
  refusal.
- `roll_back` is called only if `why_not_restorable` yields nothing, and may then be called after each
  attempt.
- A savepoint holds no output of an earlier step, so taking one does not raise the peak.
- Without a snapshot it has no copy of the weights, and is useless once an optimizer has begun to update them.

It is not a model of Python: what `docs/recovery.md` lists as unseen stays unseen.

Unseen too are a NumPy array above 64 KiB, or an item in the middle of a container of over 10,000, that a
function changes under another name, and a cell of a pandas table that has more than 10,000.
"""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from torchdebug._introspect.frames import is_users
from torchdebug._torch_private import unavailable
from torchdebug._torch_private.sharing import ROLLBACK, NoDispatch, base_of
from torchdebug._util.interpreter import read_locals
from torchdebug._util.sizes import KIB
from torchdebug.training.recovery.rerun.rollback import containers
from torchdebug.training.recovery.rerun.rollback.collector import MOST_OBJECTS, StateCollector, Surveys
from torchdebug.training.recovery.rerun.rollback.gradients import Gradients
from torchdebug.training.recovery.rerun.rollback.injected_faults import Triggers
from torchdebug.training.recovery.rerun.rollback.kinds import ATOMS, Kind, kind_of
from torchdebug.training.recovery.rerun.rollback.long_containers import LongContainers
from torchdebug.training.recovery.rerun.rollback.randomness import Randomness
from torchdebug.training.recovery.rerun.rollback.tensors import spell
from torchdebug.training.recovery.rerun.rollback.usage import Usage

_MOST_DRAWS = 64
_FAILED_IN_NEXT = "it failed inside next(), and the iterator has lost that item"


@dataclass
class _Draw:
    iterator: object
    item: object
    randomness: Randomness
    """Afterwards: making the item may have used random numbers."""
    is_replayable: bool = False


class Savepoint:
    """Taken before a unit runs. `usage` says which of the names in `namespace` the unit reads and assigns."""

    def __init__(
        self,
        namespace: MutableMapping[str, Any],
        usage: Usage,
        *,
        snapshot: bool,
        replays_next: bool,
        long_containers: LongContainers,
        earlier: Surveys | None = None,
    ) -> None:
        self.collector = StateCollector(usage, snapshot=snapshot, earlier=earlier)
        self.journal = self.collector.journal
        self.exempt = Triggers()
        self._usage = usage
        self._namespace = namespace
        self._draws: list[_Draw] | None = [] if replays_next else None
        self._not_replayable: str | None = None
        self._has_included = False
        self._bindings: dict[str, object] = {}
        self._forgotten: dict[str, int] = {}
        read = usage.read - usage.advanced if replays_next else usage.read
        self.collector.add({name: namespace[name] for name in sorted(read) if name in namespace})
        self._long_containers = long_containers
        long_containers.note(self.collector)
        for name in usage.assigned:
            value = namespace.get(name, containers.MISSING)
            if name in usage.read or type(value) in ATOMS:
                self._bindings[name] = self._stand_in(value) if name in usage.mutated else value
            else:  # Holding the last step's outputs would raise the peak, and the retry assigns them again.
                self._forgotten[name] = id(value)

    @property
    def gradients(self) -> Gradients:
        return self.journal.gradients

    def include(self, values: Mapping[str, object]) -> None:
        """For a model or optimizer that turns up while the unit runs."""
        self.journal.randomness.add_started_devices()
        self.collector.add(values)
        self._has_included = True

    def should_be_retaken(self) -> bool:
        """Ask after `roll_back`. A model that turned up may have been built by the attempt, and be garbage.

        A new savepoint would let go of it, but could not replay draws or discard accumulations.
        """
        return self._has_included and not (self._draws or self.gradients.carries_earlier_batches)

    def next(self, iterator: Any, *default: object) -> Any:
        """`next`, which in a retry gives the same items again."""
        is_restored = id(iterator) in self.collector.seen and kind_of(iterator) is Kind.OWNED
        if self._draws is None or is_restored:
            return next(iterator, *default)
        draw = next((each for each in self._draws if each.is_replayable and each.iterator is iterator), None)
        if draw is not None:
            draw.is_replayable = False
            draw.randomness.restore()
        else:
            try:
                item = next(iterator, containers.MISSING)
            except BaseException:
                self._not_replayable = _FAILED_IN_NEXT
                raise
            draw = _Draw(iterator, item, Randomness(self.collector.generators))
            self._remember(draw)
        return next(iter(()), *default) if draw.item is containers.MISSING else draw.item

    def why_not_restorable(self, frames: Iterable[FrameType]) -> Iterator[str]:
        """Why a rollback would not be exact. `frames` are those that were running inside the unit."""
        if reason := unavailable(ROLLBACK):
            yield reason
        yield from self._running_in(frames)
        if self._not_replayable:
            yield self._not_replayable
        if self.collector.count > MOST_OBJECTS:
            yield f"the step can reach more than {MOST_OBJECTS:,} objects"
        yield from self._long_containers.changed(self.collector, self._usage, self._namespace)
        yield from self.journal.why_not_restorable(self.exempt)
        if not self.collector.snapshot:
            yield from self.gradients.why_not_restorable()

    def roll_back(self) -> None:
        for name, identity in self._forgotten.items():
            if id(self._namespace.get(name, containers.MISSING)) != identity:
                containers.rebind(self._namespace, name, containers.MISSING)
        self._forgotten = dict.fromkeys(self._forgotten, id(containers.MISSING))
        if self.collector.snapshot:
            self.journal.gradients = Gradients()
        else:
            self.gradients.roll_back()
        self.journal.restore(self.exempt)
        for name, value in self._bindings.items():
            if name not in self.exempt.rebound:
                containers.rebind(
                    self._namespace, name, value.fresh() if isinstance(value, _Total) else value
                )
        for draw in self._draws or ():
            draw.is_replayable = True

    def _running_in(self, frames: Iterable[FrameType]) -> Iterator[str]:
        for frame in frames:
            if (method := frame.f_code.co_name) in ("fit", "train", "__next__") and not is_users(frame):
                receiver = id(read_locals(frame).get("self"))
                if method == "__next__" and receiver in self.journal.unrestorable:
                    yield _FAILED_IN_NEXT
                elif label := self.collector.trainers.get(receiver):
                    yield f"{spell(label)}.{method}() runs its own loop, which cannot be rewound"

    def _remember(self, draw: _Draw) -> None:
        assert self._draws is not None
        entry = self.journal.unrestorable.get(id(draw.iterator))
        if entry and not isinstance(entry.label, str):  # A variable is there only if it has other uses too.
            del self.journal.unrestorable[id(draw.iterator)]
        ended = (each for each in self._draws if each.item is containers.MISSING)
        if draw.item is not containers.MISSING and any(each.iterator is draw.iterator for each in ended):
            self._not_replayable = "the step restarts an iterator in place, as persistent workers do"
        if len(self._draws) < _MOST_DRAWS:
            self._draws.append(draw)
            self.collector.add({"the item from next()": draw.item})
        else:
            self._not_replayable = f"the step calls next() more than {_MOST_DRAWS} times"

    def _stand_in(self, value: object) -> object:
        if (
            type(value) is not Tensor
            or value.is_sparse
            or value.nbytes > KIB
            or (value.is_leaf and value.requires_grad)
        ):
            return value
        self.journal.tensors.forget_graph(value)
        return _Total(value)


class _Total:
    """`total += loss` ties `total` to the failed graph for good, so a rollback puts a twin in its place."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._node = tensor.grad_fn
        with NoDispatch():
            self._twin = tensor.clone()

    def fresh(self) -> Tensor:
        if self._tensor.grad_fn is not self._node:
            if self._tensor.requires_grad and base_of(self._tensor) is self._tensor:
                self._tensor.detach_()
            self._tensor = self._twin.clone()
            self._node = self._tensor.grad_fn
        else:
            self._tensor.detach().copy_(self._twin.detach())
        return self._tensor

"""The state at the start of a retry unit."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from torchdebug._sizes import KIB
from torchdebug._torch_private.sharing import NoDispatch, base_of
from torchdebug.errors.frames import is_users
from torchdebug.training.rollback import containers
from torchdebug.training.rollback.gradients import Gradients
from torchdebug.training.rollback.journal import ATOMS, Journal
from torchdebug.training.rollback.kinds import Kind, kind_of
from torchdebug.training.rollback.randomness import Randomness
from torchdebug.training.rollback.tensors import spell
from torchdebug.training.rollback.usage import Usage

_MOST_DRAWS = 64


@dataclass
class _Draw:
    iterator: object
    item: object
    randomness: Randomness
    """Afterwards: making the item may have used random numbers."""
    is_replayable: bool = False


class Savepoint:
    def __init__(
        self, namespace: MutableMapping[str, Any], usage: Usage, *, snapshot: bool, replays_next: bool
    ) -> None:
        self.journal = Journal(usage.mutated, snapshot=snapshot)
        self.gradients = Gradients()
        self._namespace = namespace
        self._draws: list[_Draw] | None = [] if replays_next else None
        self._overdrawn = False
        self._bindings: dict[str, object] = {}
        self._forgotten: dict[str, int] = {}
        read = usage.read - usage.advanced if replays_next else usage.read
        self.journal.add({name: namespace[name] for name in sorted(read) if name in namespace})
        for name in usage.assigned:
            value = namespace.get(name, containers.MISSING)
            if name in usage.read or type(value) in ATOMS:
                self._bindings[name] = self._stand_in(value) if name in usage.mutated else value
            else:  # Holding the last step's outputs would raise the peak, and the retry assigns them again.
                self._forgotten[name] = id(value)

    def include(self, values: Mapping[str, object]) -> None:
        """For a model or optimizer that turns up while the unit runs."""
        self.journal.randomness.add_started_devices()
        self.journal.add(values)

    def next(self, iterator: Any, *default: object) -> Any:
        """`next`, which in a retry gives the same items again."""
        is_restored = id(iterator) in self.journal.seen and kind_of(type(iterator)) is Kind.OWNED
        if self._draws is None or is_restored:
            return next(iterator, *default)
        draw = next((each for each in self._draws if each.is_replayable and each.iterator is iterator), None)
        if draw is not None:
            draw.is_replayable = False
            draw.randomness.restore()
        else:
            draw = _Draw(iterator, next(iterator, containers.MISSING), Randomness(self.journal.generators))
            self._remember(draw)
        return next(iter(()), *default) if draw.item is containers.MISSING else draw.item

    def obstacles(self, frames: Iterable[FrameType]) -> Iterator[str]:
        """Why a rollback would not be exact. `frames` are those that were running inside the unit."""
        for frame in frames if self.journal.trainers else ():
            if not is_users(frame) and (label := self.journal.trainers.get(id(frame.f_locals.get("self")))):
                yield f"{spell(label)}.{frame.f_code.co_name}() runs a loop of its own, which cannot be rewound"
                break
        if self._overdrawn:
            yield f"the step calls next() more than {_MOST_DRAWS} times"
        yield from self.journal.obstacles()
        if not self.journal.snapshot:
            yield from self.gradients.obstacles()

    def roll_back(self) -> None:
        for name, identity in self._forgotten.items():
            if id(self._namespace.get(name, containers.MISSING)) != identity:
                containers.rebind(self._namespace, name, containers.MISSING)
        self._forgotten = dict.fromkeys(self._forgotten, id(containers.MISSING))
        if self.journal.snapshot:
            self.gradients.unseal()
            self.gradients = Gradients()
        else:
            self.gradients.roll_back()
        self.journal.restore()
        for name, value in self._bindings.items():
            containers.rebind(self._namespace, name, value.fresh() if isinstance(value, _Total) else value)
        for draw in self._draws or ():
            draw.is_replayable = True

    def _remember(self, draw: _Draw) -> None:
        assert self._draws is not None
        self.journal.unrestorable.pop(id(draw.iterator), None)
        if len(self._draws) < _MOST_DRAWS:
            self._draws.append(draw)
            self.journal.add({"the item from next()": draw.item})
        else:
            self._overdrawn = True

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
        self._tensor, self._node = tensor, tensor.grad_fn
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

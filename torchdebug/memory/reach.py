"""Following references from the user's variables to tensors, as the collector does: no user code runs."""

import builtins
import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, filterfalse, repeat
from operator import not_
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any, TypeAlias

import numpy
import torch

from torchdebug._util.interpreter import is_library_file
from torchdebug.memory.census import Deadline, among, family
from torchdebug.memory.scopes import RootSet

_BATCH = 512
_MOST_ALIASES = 8
_MOST_TENSORS = 50_000  # More could not be named in time.
_PROBE_DEPTH = 5
_PROBE_WIDTH = 64 * _BATCH
_EXHAUSTED = object()
_TRAINING_RUN = "<class 'torchdebug.script.TrainingRun'>"
_ATOMS = frozenset(map(id, (NoneType, bool, int, float, str, bytes, CodeType)))


@dataclass(frozen=True)
class Root:
    name: str
    scope: RootSet


ReferenceChain: TypeAlias = tuple[Any, "ReferenceChain | Root"]
"""An object, paired with the chain that leads to whatever refers to it."""


class Search:
    """Finds the tensors and storages that some variables refer to, directly or not, before a deadline.

    It goes breadth first, so that names are short. Large containers are taken a batch at a time, in turns, so
    a data set of a million objects cannot use up the time before its small neighbours have been seen.
    """

    def __init__(self, scopes: Iterable[RootSet], deadline: Deadline, share: float) -> None:
        self.found: list[ReferenceChain] = []
        """Each tensor and storage, where it was first met."""
        self.aliases: dict[int, list[ReferenceChain]] = {}
        """By id, the other places where an object was met."""
        self._wanted = family(torch.Tensor, torch.UntypedStorage)
        self._promising = self._wanted | family(numpy.ndarray, ModuleType, type)
        self._seen: dict[int, ReferenceChain | None] = {id(sys.modules): None, id(vars(builtins)): None}
        self._pending: deque[ReferenceChain] = deque()
        self._turns: deque[Iterator[None]] = deque()
        for scope in scopes:
            self._seen |= dict.fromkeys(map(id, scope.barred))
            self._turns.append(self._meet_variables(scope))
        while (self._pending or self._turns) and not deadline.passed(share):
            if len(self.found) > _MOST_TENSORS and not self._pending:
                deadline.was_hit = True
                break
            if self._pending:
                self._enter(self._pending.popleft())
            elif next(self._turns[0], _EXHAUSTED) is _EXHAUSTED:
                self._turns.popleft()
            else:
                self._turns.rotate(-1)
        self._turns.clear()  # They refer back to this search, which would wait for the collector.

    def _meet_variables(self, scope: RootSet) -> Iterator[None]:
        names = list(scope.variables)
        values = list(scope.variables.values())
        for start in range(0, len(names), _BATCH):
            batch = values[start : start + _BATCH]
            if not self._has_no_tensors(batch):
                for name, value in zip(names[start : start + _BATCH], batch, strict=True):
                    if type(name) is str and not name.startswith("_torchdebug") and not _is_library(value):
                        self._meet((value, Root(name, scope)))
            yield

    def _meet_members(self, members: list[Any], parent: ReferenceChain) -> Iterator[None]:
        for start in range(0, len(members), _BATCH):
            batch = members[start : start + _BATCH]
            if not self._has_no_tensors(batch):
                self._meet_all(batch, parent)
            yield

    def _enter(self, place: ReferenceChain) -> None:
        members = _members(place[0])
        if len(members) > _BATCH:
            self._turns.append(self._meet_members(members, place))
        else:
            self._meet_all(members, place)

    def _meet_all(self, members: list[Any], parent: ReferenceChain) -> None:
        for member in members:
            if not issubclass(type(member), (type, ModuleType)):
                self._meet((member, parent))

    def _meet(self, place: ReferenceChain) -> None:
        key = id(place[0])
        kind = id(type(place[0]))
        if kind in _ATOMS:
            return
        if key not in self._seen:
            self._seen[key] = place
            self._pending.append(place)
            if kind in self._wanted:
                self.found.append(place)
        elif self._seen[key]:  # It is None for what the search must not enter.
            others = self.aliases.setdefault(key, [])
            if len(others) < _MOST_ALIASES:
                others.append(place)

    def _has_no_tensors(self, level: list[Any]) -> bool:
        """Whether a full batch leads to no new tensor. Plain data is dismissed here at the speed of C."""
        if len(level) < _BATCH:
            return False
        for _ in range(_PROBE_DEPTH):
            if next(among(level, self._promising), None) is not None:
                return False
            # Many may refer to one long list, which must not be expanded for each of them.
            distinct = dict(zip(map(id, level), level, strict=True))
            unseen = map(distinct.__getitem__, filterfalse(self._seen.__contains__, distinct))
            level = list(filter(gc.is_tracked, gc.get_referents(*unseen)))
            is_class = map(issubclass, map(type, level), repeat(type))  # Every instance refers to its class.
            level = list(compress(level, map(not_, is_class)))
            if not level or len(level) > _PROBE_WIDTH:
                break
        return not level


def _members(item: Any) -> list[Any]:
    if type(item) is FunctionType:  # Not its globals.
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, item.__dict__]
    if issubclass(type(item), numpy.ndarray):  # The collector sees nothing in an array.
        base, dtype = (vars(numpy.ndarray)[field].__get__(item) for field in ("base", "dtype"))
        # `tensor.numpy()` keeps the tensor as its base, and a DataFrame's column can hold any object.
        return [base, numpy.ndarray.tolist(item) if dtype.kind == "O" else None]
    if type.__repr__(type(item)) == _TRAINING_RUN:  # What it has is not for the user to delete.
        return []
    return gc.get_referents(item)


def _is_library(value: Any) -> bool:
    """Whether `value` is a class or a Python module that the user did not write."""
    if issubclass(type(value), type):
        try:
            home = vars(type)["__module__"].__get__(value)
        except AttributeError:  # `type(...)` made it, in code that has no `__name__`.
            return False
        value = sys.modules.get(home) if type(home) is str else None
        if value is None or home == "__main__":
            return False
    if not issubclass(type(value), ModuleType):
        return False
    file = vars(ModuleType)["__dict__"].__get__(value).get("__file__")
    return type(file) is not str or is_library_file(file)

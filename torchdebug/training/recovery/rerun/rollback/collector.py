"""Finding the state that a unit can reach through its names, and entering it in a journal."""

from collections import Counter, deque
from collections.abc import Mapping, Sized
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdebug._introspect.peek import is_a
from torchdebug._introspect.weak import module_table
from torchdebug._torch_private.training import all_hooks_of
from torchdebug._util.interpreter import collector_paused
from torchdebug._util.sizes import KIB, MIB
from torchdebug.training.recovery.rerun.rollback import containers, kinds
from torchdebug.training.recovery.rerun.rollback.journal import Journal, Unrestorable, progress_of
from torchdebug.training.recovery.rerun.rollback.kinds import ATOMS, Kind
from torchdebug.training.recovery.rerun.rollback.module_survey import ModuleSurvey
from torchdebug.training.recovery.rerun.rollback.randomness import GENERATORS, restorer_of
from torchdebug.training.recovery.rerun.rollback.tensors import (
    Label,
    is_copyable,
    is_weight,
    path_of,
    put_gradient,
    spell,
)
from torchdebug.training.recovery.rerun.rollback.usage import (
    LAST_ITEMS,
    Usage,
    growth_of,
    items_of,
    usage_of_function,
)

MOST_OBJECTS = 50_000
# A longer container is copied only if the code is seen to change it other than by appending.
_LONGEST_COPIED = 10_000
# A step's cost must not grow with data of which it changes little. Past these, a change is refused: the items
# of a container that are walked, those that are copied, and the bytes of an array that is assigned by items.
_MOST_ITEMS_WALKED = 1000
_MOST_ITEMS_COPIED = 50_000
_ASSIGNED = MIB
_LIBRARY_DEPTH = 6
# Tensors and arrays are copied up to these sizes, and watched beyond them.
_SMALL = 4 * KIB
_ARRAY = 64 * KIB
_BUFFER = MIB
_MUTATED = 256 * MIB
_CONTAINERS = (dict, list, tuple, set, deque, bytearray, np.ndarray)
_NUMBERS = (int, float, Tensor, np.ndarray)

Surveys: TypeAlias = dict[nn.Module, ModuleSurvey]


class StateCollector:
    """Walks the objects that a unit's names lead to, and enters each piece of state in a `Journal`.

    Weights, gradients and optimizer state are copied, to the host, only with `snapshot`. `earlier` is the
    `surveys` of the last step's collector.
    """

    def __init__(self, usage: Usage, *, snapshot: bool = False, earlier: Surveys | None = None) -> None:
        self.surveys: Surveys = module_table()
        self._earlier = earlier or module_table()
        self.journal = Journal()
        self.snapshot = snapshot
        self.generators: list[object] = []
        self.models: dict[str, nn.Module] = {}
        self.trainers: dict[int, Label] = {}
        self.unopened: list[tuple[Label, Any]] = []
        """Containers that were too long to look into."""
        self.copied: set[int] = set()
        """The ids of the arrays among those that are restored all the same."""
        self.seen: dict[int, object] = {}
        self.count = 0
        self.usages = [usage]
        """Of the unit, and of each function that it can reach."""
        self._mutated = set(usage.mutated)
        self._pending: deque[tuple[Label, str, Any, int]] = deque()
        self._sized: list[tuple[Label, str, Any, int]] = []

    def add(self, values: Mapping[str, object]) -> None:
        with collector_paused():  # The journal is no garbage, and would set off collection after collection.
            self._add(values)

    def _add(self, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            self._later(name, name, value)
        self._drain()
        # Only now is it known what all the reachable code changes in place.
        for label, name, value, _ in self._sized:  # It may grow meanwhile.
            if isinstance(value, dict | list | deque) and self._changes(items_of(path_of(label, name))):
                self._changed_items(label, name, value)
                self._drain()
        self._save_sized()

    def _changed_items(self, label: Label, name: str, value: Any) -> None:
        path = path_of(label, name)
        if not isinstance(value, dict) and not any(path in usage.indexed for usage in self.usages):
            for back in range(-LAST_ITEMS, 0):
                self._later((label, [back]), name, value[back])
        elif len(value) <= _MOST_ITEMS_WALKED or self.snapshot:
            self._items(label, name, value, 0)
        else:
            self._give_up_on(label, name, value)

    def _give_up_on(self, label: Label, name: str, value: object) -> None:
        self.journal.unrestorable[id(value)] = Unrestorable(label, name, value, None, is_too_large=True)

    def _running_usages(self) -> list[Usage]:
        """Leave out methods that no code mentions, such as the `add` of a buffer that is only sampled."""
        mentioned = frozenset[str]().union(*(usage.mentioned for usage in self.usages))
        return [usage for usage in self.usages if not usage.method or usage.method in mentioned]

    def _save_sized(self) -> None:
        totals: Counter[str] = Counter()  # A running average of the weights is as large as the model.
        for label, name, value, _ in () if self.snapshot else self._sized:
            totals[path_of(label, name)] += value.nbytes if isinstance(value, Tensor) else 0
        for label, name, value, most in self._sized:
            is_changed = (path := path_of(label, name)) in self._mutated
            is_too_much = isinstance(value, Tensor) and totals[path] > _MUTATED
            if is_changed and not is_too_much:
                most = self._most_copied(label, name, value, most)
            self._save(label, name, value, most)
        self._sized.clear()

    def _most_copied(self, label: Label, name: str, value: Any, usual: int) -> int:
        """For a value that some code changes in place. It is given up on if that needs too large a copy."""
        is_array = isinstance(value, Tensor | np.ndarray)
        path = path_of(label, name)
        if self.snapshot or (value.nbytes <= _ASSIGNED if is_array else len(value) <= _LONGEST_COPIED):
            return _MUTATED
        usages = self._running_usages()
        is_rewritten = any(path in usage.rewritten for usage in usages)
        if not is_rewritten and not any(path in usage.indexed for usage in usages):
            return usual
        if is_rewritten if is_array else len(value) <= _MOST_ITEMS_COPIED:
            return _MUTATED
        if not isinstance(value, Tensor):  # A tensor's version tells whether it was changed.
            self._give_up_on(label, name, value)
        return usual

    def _changes(self, path: str) -> bool:
        return path in self._mutated or growth_of(path) in self._mutated

    def _drain(self) -> None:
        while self._pending and self.count <= MOST_OBJECTS:
            self._visit(*self._pending.popleft())

    def _later(self, label: Label, name: str, value: object, depth: int = 0) -> None:
        """`name` is the last name on the way to `value`; `depth` counts libraries' objects on that way."""
        if type(value) not in ATOMS and id(value) not in self.seen:
            self.seen[id(value)] = value
            self._pending.append((label, name, value, depth))

    def _visit(self, label: Label, name: str, value: Any, depth: int) -> None:
        kind = type(value)
        self.count += 1
        if issubclass(kind, Tensor):
            self._tensor(label, name, value, _SMALL)
        elif issubclass(kind, nn.Module):
            self.models[spell(label)] = value
            self._module(label, value)
        elif issubclass(kind, _CONTAINERS):
            self._container(label, name, value, depth)
        elif issubclass(kind, GENERATORS):
            self.generators.append(value)
            self.journal.undo.append((name, restorer_of(value)))
        elif kind is FunctionType:
            self._function(label, name, value)
        elif kind in (MethodType, staticmethod, classmethod, partial, property):
            for part in ("__self__", "__func__", "func", "args", "keywords", "fget", "fset"):
                self._later(label, name, getattr(value, part, None), depth)
        elif issubclass(kind, type):
            self._class(value)
        elif not issubclass(kind, ModuleType):
            self._instance(label, name, value, depth)
        elif kinds.is_users_module(value.__name__) and value.__name__ != "__main__":
            self._table(vars(value))
            self._attributes(label, kinds.without_specials(vars(value)))

    def _tensor(self, label: Label, name: str, tensor: Tensor, most: int) -> None:
        if is_trained := is_weight(tensor):
            self.journal.tensors.keep_settings(tensor)
            for hooks in filter(None, all_hooks_of(tensor)):
                self._later((label, "hooks"), "hooks", tuple(hooks.values()))
            if not self.snapshot and tensor.is_leaf:
                self.journal.gradients.watch(tensor)
        if self.snapshot and is_trained:
            self.journal.tensors.copy(label, tensor, to_host=True)
            self.journal.undo.append(("", put_gradient(tensor)))
        elif is_trained or not is_copyable(tensor):
            self.journal.tensors.watch(label, tensor)
        else:
            self._sized.append((label, name, tensor, most))

    def _save(self, label: Label, name: str, value: Any, most: int) -> None:
        journal = self.journal
        if isinstance(value, Tensor):
            if value.nbytes <= most:
                journal.tensors.copy(label, value, to_host=self.snapshot)
            else:
                journal.tensors.watch(label, value)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= most and value.flags.writeable:
                self.copied.add(id(value))
                journal.undo.append((name, containers.contents(value)))
            elif most == _MUTATED:
                self._give_up_on(label, name, value)
        elif most == _MUTATED or len(value) <= (
            _MOST_ITEMS_COPIED if _is_bounded(value) else _LONGEST_COPIED
        ):
            journal.undo.append((name, containers.contents(value)))
        else:
            journal.undo.append((name, containers.length(value)))
            journal.logs.append((label, value, len(value), containers.ends(value)))

    def _module(self, label: Label, module: nn.Module) -> None:
        survey = self._earlier.get(module)
        if survey is None or survey.label != label or not survey.is_current():
            survey = ModuleSurvey(label, module)
        self.surveys[module] = survey
        self.seen.update(survey.descendants)
        self.journal.tables += survey.tables
        self.journal.undo += survey.undo
        self.journal.cudnn_dropouts += survey.dropouts
        for found, most in ((survey.parameters, 0), (survey.buffers, _MUTATED if self.snapshot else _BUFFER)):
            for place, name, tensor in found:
                if id(tensor) not in self.seen:
                    self.seen[id(tensor)] = tensor
                    self._tensor(place, name, tensor, most)
        for place, name, value in survey.others:
            self._later(place, name, value)

    def _container(self, label: Label, name: str, value: Any, depth: int) -> None:
        is_changeable = not isinstance(value, tuple)
        if depth and is_changeable and getattr(value, "nbytes", 0) <= _ARRAY:
            self.journal.watched.append((label, name, containers.watcher(value)))
        if isinstance(value, np.ndarray) or len(value) > containers.LONGEST_OPENED:
            if is_changeable and not depth:
                self._sized.append((label, name, value, _ARRAY))
            if isinstance(value, dict | list | tuple | deque | np.ndarray):
                self.unopened.append((label, value))
            return
        if is_changeable and not depth:
            self.journal.undo.append((name, containers.contents(value)))
        self._items(label, name, value, depth)

    def _items(self, label: Label, name: str, value: Any, depth: int) -> None:
        for key, item in dict.items(value) if isinstance(value, dict) else enumerate(value):
            if type(item) not in ATOMS:
                self._later((label, [key]), name, item, depth)

    def _table(self, table: dict[str, Any]) -> None:
        self.journal.tables.append((table, dict(table) if table else {}))

    def _attributes(self, label: Label, attributes: Mapping[str, object], depth: int = 0) -> None:
        for name, value in attributes.items():
            if type(value) not in ATOMS:
                self._later((label, name), name, value, depth)

    def _function(self, label: Label, own_name: str, function: FunctionType) -> None:
        self._later(label, own_name, getattr(function, "__wrapped__", None))
        if not kinds.is_users_module(function.__globals__.get("__name__", "__main__")):
            return
        usage = usage_of_function(function.__code__)
        namespace = function.__globals__
        undo = self.journal.undo
        self._mutated |= usage.mutated
        self.usages.append(usage)
        for name in usage.read:
            if name in namespace or name in usage.assigned:
                undo.append((name, containers.binding(namespace, name)))
                self._later(name, name, namespace.get(name))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if cell != CellType():  # Not empty.
                undo.append((name, partial(setattr, cell, "cell_contents", cell.cell_contents)))
                self._later(name, name, cell.cell_contents)
        names = reversed(function.__code__.co_varnames[: function.__code__.co_argcount])
        self._attributes(label, dict(zip(names, reversed(function.__defaults__ or ()), strict=False)))
        self._attributes(label, function.__kwdefaults__ or {})
        self._table(vars(function))

    def _class(self, kind: type) -> None:
        for base in kinds.users_classes(kind):
            members = kinds.without_specials(vars(base))
            self._attributes(base.__name__, members)
            self._settable(members, partial(containers.reset_member, base), (*ATOMS, Tensor, *_CONTAINERS))

    def _instance(self, label: Label, name: str, value: Any, depth: int) -> None:
        kind = kinds.kind_of(value)
        attributes = kinds.attributes_of(value)
        if kinds.is_trainer(value):
            self.trainers[id(value)] = label
        if isinstance(value, Optimizer) and "param_groups" in attributes:
            self._optimizer(label, value)
        elif kind is Kind.OWNED:
            if hasattr(type(value), "__slots__") and not type(value).__dictoffset__:
                self._settable(attributes, partial(object.__setattr__, value), (object,))
            else:
                self._table(attributes)
            self._attributes(label, attributes)
            self._later(label, "", type(value))
        elif kinds.is_progress_bar(value):
            self._settable(attributes, attributes.__setitem__, _NUMBERS)
        elif kinds.is_consumable(value, depth) or (
            not depth and self._changes(path_of(label, name)) and isinstance(value, Sized)
        ):
            self.journal.unrestorable[id(value)] = Unrestorable(label, name, value, progress_of(value))
            if depth:  # A loader's persistent workers may be as far into the next epoch.
                self.journal.watched.append((label, name, containers.attribute_watcher(attributes, ())))
        elif kind is Kind.LIBRARY and depth < _LIBRARY_DEPTH:
            numbers = {key: item for key, item in attributes.items() if not depth and is_a(item, *_NUMBERS)}
            self._settable(numbers, attributes.__setitem__, _NUMBERS)
            self.journal.watched.append(
                (label, name, containers.attribute_watcher(attributes, numbers.keys()))
            )
            self._attributes(label, attributes, depth + 1)

    def _settable(self, attributes: Mapping[str, object], put: Any, types: tuple[type, ...]) -> None:
        items = ((name, item) for name, item in attributes.items() if issubclass(type(item), types))
        self.journal.undo += [(name, partial(put, name, item)) for name, item in items]

    def _optimizer(self, label: Label, optimizer: Optimizer) -> None:
        self.seen[id(optimizer.state)] = self.seen[id(optimizer.param_groups)] = optimizer
        self.journal.undo += [
            ("", containers.contents(each)) for each in (optimizer.param_groups, optimizer.state)
        ]
        self._table(vars(optimizer))
        self._attributes(label, vars(optimizer))
        for group in optimizer.param_groups:
            self._table(group)
            self._attributes(label, {key: item for key, item in group.items() if key != "params"})
            for parameter in group["params"]:
                self._later((label, "param_groups"), "", parameter)
        if self.snapshot:
            for entry in optimizer.state.values():
                self._table(entry)
                for key, item in entry.items():
                    if isinstance(item, Tensor):
                        self.journal.tensors.copy((label, key), item, to_host=True)
                    else:
                        self._later((label, key), key, item)


def _is_bounded(container: object) -> bool:
    """Appending to it may drop its first item, which its old length would not bring back."""
    return isinstance(container, deque) and container.maxlen is not None

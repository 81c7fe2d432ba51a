"""Shallow copies of Python's mutable things (containers, variables and attributes), and putting them back."""

import operator
from collections import OrderedDict, deque
from collections.abc import MutableMapping
from contextlib import suppress
from types import CellType
from typing import Any

from torchdebug.training.recovery.rerun.rollback.kinds import slots_of

MISSING: Any = object()
"""The value of a variable that is not bound."""


class Journal:
    def __init__(self) -> None:
        self.empty_containers: list[Any] = []
        """These need no copy. A module has a dozen of them, so that saves most of the time."""
        self._containers: list[tuple[Any, list[Any]]] = []
        self._variables: list[tuple[MutableMapping[str, Any], str, object]] = []
        self._attributes: list[tuple[object, dict[str, Any]]] = []

    def save_container(self, container: Any) -> list[Any]:
        """Save a dict, list, set or deque, and return what it holds."""
        contents = _contents_of(container)
        self._containers.append((container, contents))
        return contents

    def save_variable(self, namespace: MutableMapping[str, Any], name: str) -> None:
        self._variables.append((namespace, name, namespace.get(name, MISSING)))

    def save_attributes(self, owner: object) -> dict[str, Any]:
        """Save and return attributes that are in no ordinary dict: a class's, a closure cell's, or slots."""
        attributes = _attributes_of(owner)
        self._attributes.append((owner, attributes))
        return attributes

    def restore(self) -> None:
        """Newest first, so that the oldest copy wins where something was saved twice."""
        for container, contents in reversed(self._containers):
            if not are_identical(_contents_of(container), contents):
                _refill(container, contents)
        for container in filter(None, self.empty_containers):
            container.clear()
        for namespace, name, value in reversed(self._variables):
            if value is MISSING:
                namespace.pop(name, None)
            else:
                namespace[name] = value
        for owner, saved in reversed(self._attributes):
            _reset_attributes(owner, saved)

    def current_values(self) -> list[object]:
        """Return every object that `restore` would replace if it were called now."""
        values = [namespace.get(name, MISSING) for namespace, name, _ in self._variables]
        for container in (*self.empty_containers, *(container for container, _ in self._containers)):
            values += _contents_of(container)
        for owner, _ in self._attributes:
            values += _attributes_of(owner).values()
        return values


def are_identical(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def builtin_class_of(container: object) -> Any:
    """A subclass's own methods may forbid a change, or run the user's code, so we call those of this one."""
    if type(container) is dict:
        return dict
    kinds = (OrderedDict, dict, list, set, deque, tuple, frozenset)
    return next(kind for kind in kinds if isinstance(container, kind))


def _contents_of(container: Any) -> list[Any]:
    """Return the items, or for a dict all its keys followed by all its values."""
    kind = builtin_class_of(container)
    if isinstance(container, dict):
        return [*kind.keys(container), *kind.values(container)]
    return list(kind.__iter__(container))


def _refill(container: Any, contents: list[Any]) -> None:
    kind = builtin_class_of(container)
    kind.clear(container)
    if isinstance(container, dict):
        size = len(contents) // 2
        for key, value in zip(contents[:size], contents[size:], strict=True):
            kind.__setitem__(container, key, value)
    elif kind is set:
        kind.update(container, contents)
    else:
        kind.extend(container, contents)


def _attributes_of(owner: object) -> dict[str, Any]:
    if isinstance(owner, type):
        return dict(vars(owner))
    names = ["cell_contents"] if type(owner) is CellType else list(slots_of(type(owner)))
    attributes = {}
    for name in names:
        with suppress(AttributeError, ValueError):  # The slot or the cell is empty.
            attributes[name] = object.__getattribute__(owner, name)
    return attributes


def _reset_attributes(owner: object, saved: dict[str, Any]) -> None:
    base: Any = type if isinstance(owner, type) else object  # To get past a frozen class's own methods.
    current = _attributes_of(owner)
    for name in current.keys() - saved.keys():
        base.__delattr__(owner, name)
    for name, value in saved.items():
        if current.get(name, MISSING) is not value:
            base.__setattr__(owner, name, value)

"""Undoing changes to containers, arrays and bindings."""

import operator
from collections import deque
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import numpy as np

Undo = Callable[[], object]

MISSING: Any = object()


def contents(container: Any) -> Undo:
    """A shallow copy."""
    if isinstance(container, dict):
        return partial(refill_dict, container, dict(container))
    if isinstance(container, np.ndarray):
        return partial(np.copyto, container, container.copy())
    return partial(_refill, container, list(container))


def length(container: Any) -> Undo:
    """For a log that only grows: a copy at each step would take time in the square of the steps."""
    return partial(_truncate, container, len(container))


def ends(container: Any, size: int | None = None) -> tuple[int, ...]:
    """The ids of a sequence's first item and of the last of its first `size`."""
    if not isinstance(container, list | deque):
        return ()
    return id(container[0]), id(container[(size or 0) - 1])


def has_only_grown(container: Any, size: int, before: tuple[int, ...]) -> bool:
    """As far as its ends tell, so that `length` can undo it."""
    if isinstance(container, list | deque | dict):
        return len(container) >= size and ends(container, size) == before
    return len(container) == size


def binding(namespace: MutableMapping[str, Any], name: str) -> Undo:
    return partial(rebind, namespace, name, namespace.get(name, MISSING))


def rebind(namespace: MutableMapping[str, Any], name: str, value: object) -> None:
    if value is not MISSING:
        namespace[name] = value
    elif name in namespace:
        del namespace[name]


def reset_member(kind: type, name: str, value: object) -> None:
    """Only if it has changed: an Enum refuses even the same value."""
    if vars(kind).get(name, MISSING) is not value:
        setattr(kind, name, value)


def refill_dict(container: dict[Any, Any], saved: dict[Any, Any]) -> None:
    same_keys = len(container) == len(saved) and all(map(operator.is_, container, saved))
    if not same_keys or not all(map(operator.is_, container.values(), saved.values())):
        container.clear()
        for key, value in saved.items():  # Not `update`, which a Counter takes for adding.
            container[key] = value


def _refill(container: Any, saved: list[Any]) -> None:
    if len(container) != len(saved) or not all(map(operator.is_, container, saved)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _truncate(container: Any, size: int) -> None:
    if isinstance(container, list | deque | dict):
        while len(container) > size:
            container.popitem() if isinstance(container, dict) else container.pop()

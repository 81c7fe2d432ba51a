"""Undoing changes to containers, arrays and bindings."""

import operator
from collections import deque
from collections.abc import Callable, Collection, MutableMapping
from functools import partial
from typing import Any

import numpy as np

from torchdebug.training.rollback.kinds import ATOMS

Undo = Callable[[], object]

MISSING: Any = object()
LONGEST_OPENED = 256
"""The items of a longer container are not looked at."""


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


def watcher(container: Any, ignored: Collection[str] = ()) -> Callable[[], bool]:
    """Return a function that tells whether the container has changed since now, except under these keys."""
    before = _fingerprint(container, ignored)

    def has_changed() -> bool:
        now = _fingerprint(container, ignored)
        return len(now) != len(before) or not all(map(_is_same, now, before))

    return has_changed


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


def _fingerprint(container: Any, ignored: Collection[str]) -> list[object]:
    if isinstance(container, np.ndarray):
        return [container.tobytes()]
    if len(container) > LONGEST_OPENED:
        return [len(container)]
    if isinstance(container, dict):
        return [item for key, item in list(dict.items(container)) if key not in ignored]
    return list(container)


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in ATOMS and one == other)

"""Undoing changes to containers, arrays and bindings."""

import operator
from collections import deque
from collections.abc import Callable, Collection, MutableMapping
from functools import partial
from typing import Any

import numpy as np

from torchdebug.training.recovery.rerun.rollback.kinds import ATOMS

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


def watcher(container: Any) -> Callable[[], bool]:
    """Return a function that tells whether the container has changed since now."""
    before = _fingerprint(container)

    def has_changed() -> bool:
        now = _fingerprint(container)
        return len(now) != len(before) or not all(map(_is_same, now, before))

    return has_changed


def attribute_watcher(attributes: dict[str, Any], ignored: Collection[str]) -> Callable[[], bool]:
    """Like `watcher`, for an object's attributes. One that is added does not count: it is mostly a cache."""
    before = {name: value for name, value in attributes.items() if name not in ignored}
    return lambda: not all(_is_same(attributes.get(name, MISSING), value) for name, value in before.items())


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


def _fingerprint(container: Any) -> list[object]:
    if isinstance(container, np.ndarray):
        return [container.tobytes()]
    if len(container) > LONGEST_OPENED:
        return [len(container)]
    if isinstance(container, dict):
        return list(dict.values(container))
    return list(container)


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in ATOMS and one == other)

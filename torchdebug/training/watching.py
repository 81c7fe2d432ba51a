"""Noticing what the user's code writes or clears, so that a run's own output can make way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def watching(target: object, method: str, before: Callable[..., object]) -> Iterator[None]:
    """Call `before` with the arguments of each call of one object's method."""
    original, was_replaced = getattr(target, method), method in getattr(target, "__dict__", ())

    def watched(*args: Any, **kwargs: Any) -> Any:
        before(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(target, method, watched)
    try:
        yield
    finally:
        if was_replaced:
            setattr(target, method, original)
        else:
            vars(target).pop(method, None)

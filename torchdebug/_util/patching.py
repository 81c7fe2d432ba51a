"""Replacing an attribute for a while, where other libraries may replace it too. Needs no torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any


@contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Inside the block, `owner.name` is `replacement`.

    If someone wraps it in turn, their patch stays after the block, and so `replacement` must stay harmless.
    """
    was_own = name in vars(owner)
    original = vars(owner).get(name)
    try:
        setattr(owner, name, replacement)
        yield
    finally:
        if vars(owner).get(name) is replacement:
            if was_own:
                setattr(owner, name, original)
            else:
                delattr(owner, name)


@contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, calling `owner.name(...)` calls `wrapper(original, ...)`."""
    original = getattr(owner, name)
    is_active = True

    @wraps(original)
    def hook(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    try:
        with patched(owner, name, hook):
            yield
    finally:
        is_active = False

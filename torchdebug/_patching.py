"""Wrapping a hook that other libraries wrap too. Needs no torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, calling `owner.name(...)` calls `wrapper(original, ...)`.

    Someone may wrap it in turn. It then has to stay after the block, but only passes calls on.
    """
    was_own, original, is_active = name in vars(owner), getattr(owner, name), True

    def hook(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    setattr(owner, name, hook)
    try:
        yield
    finally:
        is_active = False
        if vars(owner).get(name) is hook:
            if was_own:
                setattr(owner, name, original)
            else:
                delattr(owner, name)

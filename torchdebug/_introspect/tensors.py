"""Finds the tensors in a nested value, such as a batch or the arguments of a call."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from itertools import islice
from typing import Any

from torch import Tensor

from torchdebug._introspect.values import SCALAR_TYPE_IDS, brief, items_of
from torchdebug._util.describe import is_tensor

_DEEPEST_BATCH = 8


def tensors_in(value: object, depth: int) -> Iterator[Tensor]:
    """Yield the tensors in `value`, looking through at most `depth` levels of mappings, tuples and lists.

    It builds no names, so it is cheap enough to call on the inputs of every training step.
    """
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, Mapping | tuple | list):
        items = value.values() if isinstance(value, Mapping) else value
        for item in items:
            yield from tensors_in(item, depth - 1)


def map_tensors(function: Callable[[Tensor], object], value: Any, depth: int = _DEEPEST_BATCH) -> Any:
    """Return `value` with `function` applied to each tensor in its tuples, lists and mappings.

    A container keeps its class. It is copied only if something in it is replaced.
    """
    if isinstance(value, Tensor):
        return function(value)
    if not depth or not isinstance(value, MutableMapping | tuple | list):
        return value
    old = dict(value.items() if isinstance(value, MutableMapping) else enumerate(value))
    new = {key: map_tensors(function, item, depth - 1) for key, item in old.items()}
    replaced = [key for key in old if new[key] is not old[key]]
    if not replaced:
        return value
    if isinstance(value, tuple):
        is_named = hasattr(value, "_fields") and hasattr(value, "_make")
        return type(value)(*new.values()) if is_named else type(value)(new.values())
    copied = copy.copy(value)
    for key in replaced:
        copied[key] = new[key]
    return copied


def tensors_by_path(
    value: object, most_items: int, *, depth: int = 9, width: int | None = None
) -> tuple[list[tuple[str, Tensor]], bool]:
    """Return the tensors in `value` with paths such as `['x'][0]`, and whether the search was complete.

    Unlike `tensors_in`, this is safe on any variable: it runs none of the value's code, and survives cycles.
    It goes breadth first through `depth` levels, and looks at `most_items` items in all. With `width`, only
    that many items of each container count as part of the search.
    """
    if is_tensor(value):
        return [("", value)], True
    found: list[tuple[str, Tensor]] = []
    pending = deque([("", value, 1)])
    seen = {id(value)}
    complete = True
    while pending:
        path, container, level = pending.popleft()
        for key, item, is_field in islice(items_of(container), width):
            most_items -= 1
            if most_items < 0:
                return found, False
            if id(type(item)) in SCALAR_TYPE_IDS:
                continue
            inner = f"{path}.{key}" if is_field else f"{path}[{brief(key)}]"
            if is_tensor(item):
                found.append((inner, item))
            elif level == depth:
                complete = False
            elif id(item) not in seen:
                seen.add(id(item))
                pending.append((inner, item, level + 1))
    return found, complete


def rows_in(batch: object) -> int:
    """Return the length of dimension 0 that most of the batch's tensors have, or 0 if it holds none."""
    lengths = [tensor.size(0) for tensor in tensors_in(batch, _DEEPEST_BATCH) if tensor.dim()]
    return max(lengths, key=lengths.count, default=0)

"""Finds the tensors in a nested value, such as a batch or the arguments of a call."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice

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

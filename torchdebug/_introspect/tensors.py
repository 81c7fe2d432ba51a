"""Finds the tensors in a nested value, such as a batch or the arguments of a call."""

from collections.abc import Iterator, Mapping

from torch import Tensor


def tensors_in(value: object, depth: int) -> Iterator[Tensor]:
    """Yield the tensors in `value`, looking through at most `depth` levels of mappings, tuples and lists.

    It builds no names, so it is cheap enough to call on the inputs of every training step.
    """
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)

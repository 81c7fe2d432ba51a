"""Finds which samples of a data set a batch was made of.

Trainers fetch ahead and copy each batch to the device, so neither order nor identity tells which of a
DataLoader's batches a model was given. They are matched by an excerpt of their values.
"""

import inspect
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Subset, default_collate

from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.samplers import Draw, watching_draws
from torchdebug._util.randomness import Randomness
from torchdebug.recompute.saved import plain_storage

_DEEPEST = 4
_MOST_BATCHES = 512
_MOST_FETCHED_AHEAD = 8
_MOST_TENSORS = 8
_VALUES_OF_A_ROW = 128
# Fewer whole numbers than this, such as a small batch's labels, can be equal by chance.
_LEAST_INTEGERS = 16


class _Batch(NamedTuple):
    """A `Draw` that keeps nothing alive: a data set may be on the device, and a collator may hold a model."""

    dataset: Callable[[], Any]
    indices: tuple[int, ...]
    collate: Callable[[], Any]
    excerpts: list[Tensor]


class DrawnBatches:
    """The batches that DataLoaders have lately given."""

    def __init__(self) -> None:
        self._batches: deque[_Batch] = deque(maxlen=_MOST_BATCHES)
        self._thread = threading.get_ident()

    def watching(self) -> AbstractContextManager[None]:
        return watching_draws(self._add)

    def forget_used(self) -> None:
        """After an update, keep only as many as a trainer may have fetched ahead."""
        while len(self._batches) > _MOST_FETCHED_AHEAD:
            self._batches.popleft()

    def forget(self) -> None:
        self._batches.clear()

    def draw_of(self, data: list[Tensor]) -> Draw | None:
        """Return the samples of the one batch that has the most tensors in common with `data`."""
        scores = [
            (_matches(batch, data), Draw(batch.dataset(), batch.indices, batch.collate()))
            for batch in self._batches
        ]
        if len({id(draw.dataset) for score, draw in scores if score}) > 1:
            return None  # The step uses two loaders, and a row is in a batch of each.
        most = max((score for score, _ in scores), default=0)
        best = {(id(draw.dataset), draw.indices): draw for score, draw in scores if score == most}
        return best.popitem()[1] if most and len(best) == 1 else None

    def _add(self, batch: object, draw: Draw | None) -> None:
        if draw is None or threading.get_ident() != self._thread:
            return
        with unobserved():
            tensors = with_rows(list(tensors_in(batch, _DEEPEST)), len(draw.indices))
            excerpts = [_excerpt(each).clone() for each in tensors[:_MOST_TENSORS]]
        self._batches.append(
            _Batch(_reference(draw.dataset), draw.indices, _reference(draw.collate), excerpts)
        )


def _reference(value: object) -> Callable[[], Any]:
    """Return a weak reference, or a strong one to what allows none, such as a list."""
    try:
        return weakref.WeakMethod(value) if inspect.ismethod(value) else weakref.ref(value)
    except TypeError:
        return lambda: value


def with_rows(tensors: list[Tensor], rows: int) -> list[Tensor]:
    """Return those that are ordinary tensors of this many rows."""
    plain = [each for each in tensors if plain_storage(each) is not None and each.dim() and each.numel()]
    return [each for each in plain if len(each) == rows]


def sample_in_row(draw: Draw, row: int, data: list[Tensor]) -> str:
    """Return words such as `sample 77 of the dataset`, or "" if the `collate_fn` may have moved the row."""
    index = draw.indices[row]
    if draw.dataset is None:  # It has been freed, and may have been a Subset.
        return ""
    if not (len(draw.indices) == 1 or _keeps_order(draw.collate) or _is_in_row(draw, row, data)):
        return ""
    dataset = draw.dataset
    if type(dataset) is not Subset:
        return f"sample {index} of the dataset"
    whole = index
    while type(dataset) is Subset:
        whole = int(dataset.indices[whole])
        dataset = dataset.dataset
    return f"sample {index} of the Subset, and sample {whole} of the whole dataset"


def _excerpt(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(len(tensor), -1)
    stride = rows.shape[1] // _VALUES_OF_A_ROW + 1
    return rows[:, ::stride]


def _matches(batch: _Batch, data: list[Tensor]) -> int:
    """Count the batch's tensors that are in `data`, even if flattened, moved or cast."""
    given = [_excerpt(each).cpu() for each in with_rows(data, len(batch.indices))]
    matches = 0
    for excerpt in batch.excerpts:
        if _is_telling(excerpt) and any(_are_equal(excerpt.to(each), each) for each in given):
            matches += 1
    return matches


def _is_telling(excerpt: Tensor) -> bool:
    """Return whether a match would mean something. Every batch may have the same mask."""
    if len(excerpt) > 1 and bool((excerpt == excerpt[0]).all()):
        return False
    return excerpt.is_floating_point() or excerpt.numel() >= _LEAST_INTEGERS


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _keeps_order(collate: Any) -> bool:
    if type(collate).__name__ == "RemoveColumnsCollator":  # Trainer wraps the user's collator in this.
        collate = collate.data_collator
    return (
        collate is default_collate or getattr(collate, "__module__", "") == "transformers.data.data_collator"
    )


def _is_in_row(draw: Draw, row: int, data: list[Tensor]) -> bool:
    """Load the one sample again, and return whether this row, and no other, starts with its values."""
    randomness = Randomness()
    try:
        alone = draw.collate([draw.dataset[draw.indices[row]]])
    except Exception:  # The data set may work only in a worker, or the collate_fn only on whole batches.
        return False
    finally:
        randomness.restore()
    for sample in with_rows(list(tensors_in(alone, _DEEPEST)), 1):
        for tensor in with_rows(data, len(draw.indices)):
            if tensor.dim() == sample.dim():
                unpadded = tensor[(slice(None), *map(slice, sample.shape[1:]))]
                is_equal = [_are_equal(each, sample[0].to(each)) for each in unpadded]
                if torch.tensor(is_equal).nonzero().flatten().tolist() == [row]:
                    return True
    return False

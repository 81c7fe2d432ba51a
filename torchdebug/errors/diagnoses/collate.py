"""Samples that a DataLoader cannot make into a batch."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy

from torchdebug._introspect.peek import entries, is_a
from torchdebug._torch_private.frames import awaited_indices, collated_samples, fetched_indices
from torchdebug._torch_private.module_names import COLLATION
from torchdebug._util.describe import is_tensor
from torchdebug.errors.failure import Failure, shape_of

_UNEQUAL = re.compile(r"got (\[[\d, ]*\]) at entry 0 and (\[[\d, ]*\]) at entry (\d+)")
_ADVICE = "Make them alike in the dataset, or pad them in a collate_fn."


def diagnose(failure: Failure) -> Iterator[str]:
    if re.search(r"default_collate: .* found <class 'PIL\.", failure.message):
        yield (
            f"The dataset gives a PIL image{_field(_batches(failure))}, which cannot be put into a batch. "
            "End its transform with `transforms.ToTensor()`."
        )
    elif failure.inside(COLLATION):
        yield from _in_this_process(failure)
    elif "DataLoader worker" in failure.message and "collate" in failure.message:
        yield from _in_a_worker(failure)


def _batches(failure: Failure) -> list[object]:
    return [batch for frame in failure.frames if (batch := collated_samples(frame.live)) is not None]


def _in_this_process(failure: Failure) -> Iterator[str]:
    batches = _batches(failure)
    samples = [sample for _, sample in entries(batches[-1])] if batches else []
    looks = [_look(sample) for sample in samples]
    if set(looks) == {"None"}:
        field = _field(batches)
        hint = "" if field else " Does `__getitem__` lack a `return`?"
        yield f"Every sample of the batch has None{field}, which cannot be put into a batch.{hint}"
    if len(set(looks)) < 2:
        return
    [(usual, count)] = Counter(looks).most_common(1)
    odd = next(entry for entry, look in enumerate(looks) if look != usual)
    indices = next(filter(None, (fetched_indices(frame.live) for frame in failure.frames)), None)
    indices = indices if indices and len(indices) == len(samples) else None
    others = "the rest of its batch" if count == len(looks) - 1 > 1 else _sample(looks.index(usual), indices)
    field = _field(batches)
    yield (
        f"The samples differ{field}: {_sample(odd, indices)} has {looks[odd]}, "
        f"but {others} has {usual}. {_ADVICE}"
    )


def _in_a_worker(failure: Failure) -> Iterator[str]:
    indices = next(filter(None, (awaited_indices(frame.live) for frame in failure.frames)), None)
    if unequal := _UNEQUAL.search(failure.message):
        first, other, entry = unequal.groups()
        yield (
            f"The samples differ: {_sample(int(entry), indices)} has shape {other}, "
            f"but {_sample(0, indices)} has shape {first}. {_ADVICE}"
        )
    else:
        batch = f"the batch that starts at dataset index {indices[0]}" if indices else "a batch"
        is_size = re.search("not resizable|equal size", failure.message)
        yield f"The samples of {batch} {'differ in size' if is_size else 'cannot be put together'}."
    if not (unequal and indices):
        yield "A worker keeps its samples to itself; with num_workers=0 this report can name the odd one."


def _sample(entry: int, indices: Sequence[object] | None) -> str:
    index = indices[entry] if indices and entry < len(indices) else None
    return f"dataset index {index}" if is_a(index, int, numpy.integer) else f"entry {entry} of the batch"


def _look(sample: object) -> str:
    """What has to be the same in all samples."""
    if is_tensor(sample):
        return f"shape {shape_of(sample)}"
    if type(sample) is numpy.ndarray:
        return f"shape {list(sample.shape)}"
    if is_a(sample, list, tuple):
        return f"length {sum(1 for _ in entries(sample))}"
    if is_a(sample, dict):
        return f"keys {sorted(key for key, _ in entries(sample) if type(key) is str)}"
    return "None" if sample is None else f"type {type(sample).__name__}"


def _field(batches: Sequence[object]) -> str:
    """` in sample['ids']`: collation goes one level into the samples with each call."""
    firsts = [next((sample for _, sample in entries(batch)), None) for batch in batches]
    keys = [
        next((key for key, part in entries(outer) if part is inner), None)
        for outer, inner in pairwise(firsts)
    ]
    path = "".join(f"[{key!r}]" for key in keys if type(key) in (int, str))
    return f" in sample{path}" if path else ""

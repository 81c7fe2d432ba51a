"""Diagnoses for datasets, their samples and the batches that a DataLoader makes of them."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy
from torch.utils.data import DataLoader

from torchdebug._introspect.frames import Frame
from torchdebug._introspect.peek import attribute, entries, first_value, is_a, peek, scope_of
from torchdebug._introspect.source import definition_of, place_of, statements_of
from torchdebug._introspect.values import type_name
from torchdebug._torch_private.frames import awaited_indices, collated_samples, fetched_indices
from torchdebug._torch_private.module_calls import is_module
from torchdebug._torch_private.module_names import COLLATION
from torchdebug._util.describe import is_tensor
from torchdebug._util.text import listed
from torchdebug.errors.failure import Failure, shape_of
from torchdebug.errors.variables import tensors_among, values_in

_UNEQUAL = re.compile(r"got (\[[\d, ]*\]) at entry 0 and (\[[\d, ]*\]) at entry (\d+)")
_PAD_THEM = "Make them alike in the dataset, or pad them in a collate_fn."
_PANDAS_IN_A_WORKER = re.compile(
    r"DataLoader worker.*pandas.core.(series|frame|indexing)\.py.*KeyError: (?:np\.int64\()?(\d+)\)?\s*$",
    re.DOTALL,
)
_UNPICKLABLE = re.compile(r"Can't (pickle|get) (local object|.*<lambda>)")
_MOST_FRAMES = 8


def collation(failure: Failure) -> Iterator[str]:
    """Explain samples that a DataLoader cannot make into a batch."""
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
    forms = [_form(sample) for sample in samples]
    field = _field(batches)
    if set(forms) == {"None"}:
        hint = "" if field else " Does `__getitem__` lack a `return`?"
        yield f"Every sample of the batch has None{field}, which cannot be put into a batch.{hint}"
    if len(set(forms)) < 2:
        return
    [(usual, count)] = Counter(forms).most_common(1)
    odd = next(entry for entry, form in enumerate(forms) if form != usual)
    indices = next(filter(None, (fetched_indices(frame.live) for frame in failure.frames)), None)
    indices = indices if indices and len(indices) == len(samples) else None
    is_the_only_odd_one = count > 1 and count == len(forms) - 1
    others = "the rest of its batch" if is_the_only_odd_one else _sample(forms.index(usual), indices)
    yield (
        f"The samples differ{field}: {_sample(odd, indices)} has {forms[odd]}, "
        f"but {others} has {usual}. {_PAD_THEM}"
    )


def _in_a_worker(failure: Failure) -> Iterator[str]:
    indices = next(filter(None, (awaited_indices(frame.live) for frame in failure.frames)), None)
    if unequal := _UNEQUAL.search(failure.message):
        first, other, entry = unequal.groups()
        yield (
            f"The samples differ: {_sample(int(entry), indices)} has shape {other}, "
            f"but {_sample(0, indices)} has shape {first}. {_PAD_THEM}"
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


def _form(sample: object) -> str:
    """Describe what has to be the same in all samples: the shape, length, keys or type."""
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
    """Return words such as ` in sample['ids']`. Each nested call of collation goes one key further in."""
    firsts = [first_value(batch) for batch in batches]
    keys = [
        next((key for key, part in entries(outer) if part is inner), None)
        for outer, inner in pairwise(firsts)
    ]
    path = "".join(f"[{key!r}]" for key in keys if type(key) in (int, str))
    return f" in sample{path}" if path else ""


def dataset(failure: Failure) -> Iterator[str]:
    """Explain a dataset that cannot be indexed, or that cannot be sent to a DataLoader's workers."""
    if isinstance(failure.error, KeyError):
        yield from _pandas_lookup(failure)
    elif _UNPICKLABLE.search(failure.message) and failure.inside("torch.utils.data"):
        what = "a lambda" if "<lambda>" in failure.message else "something defined inside a function"
        yield (
            "Workers that are spawned, as on Windows and macOS, get the dataset, its transforms and the "
            f"collate_fn by pickling, and {what} cannot be pickled. "
            "Define it by name at the top level of a .py file, or pass num_workers=0."
        )


def _pandas_lookup(failure: Failure) -> Iterator[str]:
    frame = next((frame for frame in failure.frames if frame.library == "pandas"), None)
    row = next(iter(failure.error.args), None)
    if frame and is_a(row, int, numpy.integer) and failure.inside("torch.utils.data"):
        is_table = type_name(frame.receiver) == "DataFrame"
    elif found := _PANDAS_IN_A_WORKER.search(failure.message):
        is_table = found[1] == "frame" and "indexing.py" not in failure.message
        row = found[2]
    else:
        return
    if is_table:
        yield f"`[{row}]` on a DataFrame looks for a column of that name. For a row, use `.iloc[index]`."
    else:
        yield (
            f"pandas looks rows up by label, not by position, and no row has the label {row}: a split or a "
            "filter leaves gaps. Use `.iloc[index]`, or call `.reset_index(drop=True)` after the split."
        )


def unpacked_keys(failure: Failure) -> Iterator[str]:
    """Explain a dictionary that was unpacked like a tuple, as in `x, y = batch`, which gives its keys."""
    if sentence := unpacking_cause(failure.message, failure.frames):
        yield sentence


def unpacking_cause(message: str, frames: Sequence[Frame]) -> str | None:
    """Return the diagnosis. Such an error often has no frame of torch's, so this also decides on a report."""
    if "values to unpack" in message and frames:
        statement = place_of(frames[-1]).statement
        if statement and _unpacks_a_dict(statement, scope_of(frames[-1])):
            return (
                "The batch is a dictionary, and unpacking one gives its keys. Take its values by key instead."
            )
    elif re.search(r"\bstr\b", message):
        users = [frame for frame in frames if frame.library is None]
        for frame in users[-_MOST_FRAMES:]:
            for statement in statements_of(place_of(frame).scope):
                sentence = _keys_bound_by(statement, scope_of(frame))
                if sentence and statement.lineno <= frame.line:
                    return sentence
    return None


def _keys_bound_by(statement: ast.stmt, scope: Mapping[str, object]) -> str | None:
    names = _unpacked_names(statement)
    keys = [scope.get(name) for name in names]
    if not keys or any(type(key) is not str for key in keys):
        return None
    match statement:
        case ast.Assign(_, ast.Call(function)) if is_module(peek(function, scope)):
            what = "the model's output"
            example = "output"
        case _ if _loader_in(statement, scope) is not None or _unpacks_a_dict(statement, scope):
            what = "the batch"
            example = "batch"
        case _:
            return None
    return (
        f"Line {statement.lineno} unpacks {what}, which is a dictionary, so it gives the keys "
        f"{listed(list(map(repr, keys)))}. Take the values by key: `{names[-1]} = {example}[{keys[-1]!r}]`."
    )


def _unpacked_names(statement: ast.stmt) -> list[str]:
    """Return `x` and `y` for `x, y = ...`, `for x, y in ...` and `for i, (x, y) in ...`."""
    match statement:
        case ast.Assign([ast.Tuple(parts)]) | ast.For(ast.Tuple([_, ast.Tuple(parts)])):
            return list(map(ast.unparse, parts))
        case ast.For(ast.Tuple(parts)) if "enumerate" not in ast.unparse(statement.iter):
            return list(map(ast.unparse, parts))
    return []


def _loader_in(statement: ast.stmt, scope: Mapping[str, object]) -> object:
    source = statement.iter if isinstance(statement, ast.For) else getattr(statement, "value", None)
    values = values_in([source], scope) if source else {}
    return next((value for value in values.values() if is_a(value, DataLoader)), None)


def _unpacks_a_dict(statement: ast.stmt, scope: Mapping[str, object]) -> bool:
    if not _unpacked_names(statement):
        return False
    if isinstance(statement, ast.Assign) and is_a(batch := peek(statement.value, scope), Mapping):
        return bool(tensors_among({"batch": batch}))
    loader = _loader_in(statement, scope)
    if getattr(attribute(loader, "collate_fn"), "__name__", "") != "default_collate":
        return False
    # The batch itself is gone, and the dataset must not be run again.
    dataset = attribute(loader, "dataset")
    code = getattr(attribute(dataset, "__getitem__"), "__code__", None)
    if definition := code and definition_of(code):
        return isinstance(getattr(definition.body[-1], "value", None), ast.Dict)
    return is_a(first_value(dataset), dict)

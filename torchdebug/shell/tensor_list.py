"""The inspector's list of a frame's tensors: the inputs first, and one row for each module, which opens."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from torchdebug._introspect.module_paths import weights_in
from torchdebug._introspect.peek import attribute, entries, is_a
from torchdebug._introspect.tensors import tensors_by_path
from torchdebug._introspect.values import type_name
from torchdebug._torch_private.module_calls import children_of, is_module, tensors_of
from torchdebug._torch_private.storages import gradient_of
from torchdebug._util.describe import describe_tensor, is_tensor
from torchdebug._util.text import counted

_INPUTS = ("batch", "inputs", "input", "input_ids", "x", "images", "labels", "targets", "target", "y")
_MOST_ROWS = 1000
_MOST_SEARCHED = 100_000
_MOST_UNFOLDED = 12


@dataclass(frozen=True)
class Row:
    """A tensor, or else something that opens: a module, an optimizer or a long container."""

    name: str
    label: str
    value: object


@dataclass(frozen=True)
class TensorList:
    rows: list[Row]
    note: str
    """What is left out, if anything."""


def list_tensors(variables: Mapping[str, object], opened: list[str]) -> TensorList:
    """List a frame's variables or, inside them, the row that the names in `opened` lead to."""
    ordered = sorted(variables.items(), key=lambda pair: _rank(*pair))
    rows = [row for name, value in ordered for row in _rows_for(name, value)]
    is_complete = True
    for name in opened:
        value = next((row.value for row in rows if row.name == name), None)
        rows, is_complete = _contents(name, value)
    if is_complete and len(rows) <= _MOST_ROWS:
        return TensorList(rows, "")
    rows = rows[:_MOST_ROWS]
    way_out = "For the others, call debug.plot in a %%debug_shell cell."
    return TensorList(rows, f"Only the first {counted(len(rows), 'row')} are listed. {way_out}")


def _rank(name: str, value: object) -> int:
    if is_module(value) or is_a(value, torch.optim.Optimizer, torch.nn.Parameter):
        return 3
    if name in _INPUTS:
        return 0
    return 1 if is_tensor(value) else 2


def _rows_for(name: str, value: object) -> Iterator[Row]:
    if is_module(value):
        if count := len(list(weights_in(value))):
            yield Row(name, f"▸ {name}: {type_name(value)}, {counted(count, 'tensor')}", value)
        return
    found, is_complete = _tensors_in(name, value)
    if len(found) > _MOST_UNFOLDED or (found and not is_complete) or (found and _is_optimizer(value)):
        at_least = "" if is_complete else "at least "
        yield Row(name, f"▸ {name}: {type_name(value)}, {at_least}{counted(len(found), 'tensor')}", value)
    else:
        yield from _tensor_rows(found)


def _contents(name: str, value: object) -> tuple[list[Row], bool]:
    """Return the rows inside a row that opens, and whether they are all there are."""
    if not is_module(value):
        found, is_complete = _tensors_in(name, value)
        return list(_tensor_rows(found)), is_complete
    rows = list(_tensor_rows([(f"{name}.{own}", tensor) for own, tensor in tensors_of(value).items()]))
    for path, child in children_of(value).items():
        rows += _rows_for(f"{name}.{path}", child)
    return rows, True


def _is_optimizer(value: object) -> bool:
    return is_a(value, torch.optim.Optimizer)


def _tensors_in(name: str, value: object) -> tuple[list[tuple[str, torch.Tensor]], bool]:
    if _is_optimizer(value):
        name += ".state"
        value = [state for _, state in entries(attribute(value, "state"))]
    found, is_complete = tensors_by_path(value, _MOST_SEARCHED)
    return [(name + path, tensor) for path, tensor in found], is_complete


def _tensor_rows(tensors: list[tuple[str, torch.Tensor]]) -> Iterator[Row]:
    # One more than is shown, so that the list is known to be cut.
    for name, tensor in tensors[: _MOST_ROWS + 1]:
        yield Row(name, f"{name}: {describe_tensor(tensor)}", tensor)
        if (grad := gradient_of(tensor)) is not None:
            yield Row(f"{name}.grad", f"{name}.grad: {describe_tensor(grad)}", grad)

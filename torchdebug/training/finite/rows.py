"""Finds the rows of a batch that caused a NaN or an infinity.

A layer's tensors may be flattened or transposed, so a position in one only suggests a row. A row is named
only if the NaN goes away when a copy of another row takes its place.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchdebug._introspect.module_paths import modules_in
from torchdebug._introspect.tensors import rows_in
from torchdebug._torch_private.samplers import Draw
from torchdebug._util.text import listed
from torchdebug.errors.origins import Origin
from torchdebug.errors.trace_result import Spread
from torchdebug.training.finite.recording import Recording
from torchdebug.training.finite.repeating import Repeater
from torchdebug.training.finite.samples import DrawnBatches, sample_in_row, with_rows

_MOST_ROWS = 4


def rows_to_blame(recording: Recording, repeater: Repeater, origin: Origin, drawn: DrawnBatches) -> str:
    """Return a sentence on the rows and their samples, or "" if none can be named for certain."""
    data = recording.data()
    size = rows_in([each for each in recording.steps[0].inputs if isinstance(each, Tensor)])
    batch = with_rows(data, size)
    draw = drawn.draw_of(data)
    if draw is None and _may_be_time_first(recording):
        return ""
    if not batch or (draw is not None and len(draw.indices) != size):
        return ""
    if size == 1:
        sample = "" if draw is None else sample_in_row(draw, 0, data)
        return f"The batch is {sample}." if sample else ""
    for rows in dict.fromkeys(_suspects(origin.spread, batch)):
        if 0 < len(rows) < size and repeater.origin(_without(rows, batch)) is None:
            return _sentence(rows, draw, data, _position(origin.spread, batch, rows[0]))
    return ""


def _sentence(rows: tuple[int, ...], draw: Draw | None, data: list[Tensor], position: str) -> str:
    samples = {}
    if draw is not None:
        samples = {row: sample_in_row(draw, row, data) for row in rows[:_MOST_ROWS]}
    if len(rows) == 1:
        sample = f" ({samples[rows[0]]})" if samples.get(rows[0]) else ""
        return f"It comes from row {rows[0]} of the batch{sample}{position}."
    names = [f"{row} ({samples[row]})" if samples.get(row) else str(row) for row in rows]
    return f"It comes from these rows of the batch: {listed(names, _MOST_ROWS)}."


def _may_be_time_first(recording: Recording) -> bool:
    layers = (layer for module in recording.modules() for _, layer in modules_in(module))
    return any(vars(layer).get("batch_first") is False for layer in layers)


def _suspects(spread: Spread | None, batch: list[Tensor]) -> Iterator[tuple[int, ...]]:
    """Yield sets of rows: those that the tensor's positions suggest, then the one with the largest value."""
    size = len(batch[0])
    if spread is not None and spread.shape:
        if spread.shape[0] % size == 0:
            each_row = spread.shape[0] // size
            yield tuple(sorted({index // each_row for index in spread.indices[0]}))
        if spread.shape[1:2] == (size,):
            yield spread.indices[1]
    floats = [each.detach().reshape(size, -1) for each in batch if each.is_floating_point()]
    if floats:
        largest = [torch.linalg.vector_norm(each, torch.inf, dim=1).float().cpu() for each in floats]
        yield (int(torch.stack(largest).amax(0).argmax()),)


def _without(rows: tuple[int, ...], batch: list[Tensor]) -> dict[int, Tensor]:
    """Return, by `id`, copies of the batch's tensors in which other rows stand in for `rows`."""
    others = [row for row in range(len(batch[0])) if row not in rows]
    order = list(range(len(batch[0])))
    for number, row in enumerate(rows):
        order[row] = others[number % len(others)]
    return {id(each): each.detach()[order].requires_grad_(each.requires_grad) for each in batch}


def _position(spread: Spread | None, batch: list[Tensor], row: int) -> str:
    """Return words on the first token to blame, if the tensor has one vector for each of the batch's."""
    tokens = [tuple(each.shape) for each in batch if each.dim() == 2 and not each.is_floating_point()]
    if spread is None or not tokens:
        return ""
    size, length = tokens[0]
    if spread.shape[:-1] == (size, length) and spread.indices[0] == (row,):
        return f", first at position {spread.indices[1][0]}"
    if spread.shape[:-1] == (size * length,) and {index // length for index in spread.indices[0]} == {row}:
        return f", first at position {spread.indices[0][0] % length}"
    return ""

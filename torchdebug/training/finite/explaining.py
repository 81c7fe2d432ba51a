"""Adds to the error of `--check-finite` where the NaN began, and in which batch and row."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchdebug._introspect.layer_names import ModelNames
from torchdebug._introspect.module_paths import class_name
from torchdebug._introspect.tensors import tensors_in
from torchdebug.errors.origins import Origin, described
from torchdebug.errors.trace_result import TraceResult
from torchdebug.training.finite.check import read_largest
from torchdebug.training.finite.recording import Recording
from torchdebug.training.finite.repeating import Repeater
from torchdebug.training.finite.rows import rows_to_blame
from torchdebug.training.finite.samples import DrawnBatches
from torchdebug.training.state import RunState
from torchdebug.training.state.models import Models

_DEEPEST = 4
_BATCH = "the input "
_COMPUTED = torch.empty(0, device="cpu", requires_grad=True)
"""Stands for the result of an earlier step. Some containers, such as PackedSequence, take only tensors."""


class Batch(NamedTuple):
    """One of the backward passes that a step accumulates."""

    number: int
    """Counted from 1."""
    recording: Recording | None
    losses: list[Tensor]


def explain_into(
    error: BaseException, batches: list[Batch], total: int, drawn: DrawnBatches, state: RunState
) -> None:
    """Store on `error` what computing the batches again shows. Each answer stands if a later one fails."""
    with_bad_loss = [batch for batch in batches if not math.isfinite(read_largest(batch.losses))]
    names = ModelNames(state.models.named())
    for batch in with_bad_loss[:1] or batches:
        recording = batch.recording
        if recording is None:
            continue
        sources = [*_weights_and_buffers(state.models), *_data_of(recording)]
        saves_memory = state.options.checkpoint != "off"
        repeater = Repeater(recording, sources, has_backward=not with_bad_loss, saves_memory=saves_memory)
        origin = repeater.origin()
        if origin is None:
            continue
        origin = _earliest(origin)
        remarks = []
        if total > 1:
            remarks.append(f"It is in batch {batch.number} of the {total} that this step has accumulated.")
        TraceResult.add(error, repeated=described(origin, names), remarks=tuple(remarks))
        # Under `--split` the model may have been given only a part of the batch.
        rows = "" if state.options.split else rows_to_blame(recording, repeater, origin, drawn)
        if rows:
            TraceResult.add(error, remarks=(*remarks, rows))
        if origin.location.modules:
            # A post-mortem offers the frames of a context, even of one that is not printed.
            error.__context__ = repeater.stopped_at(origin)
            error.__suppress_context__ = True
        return


def named_tensors(models: Models) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights and buffers of the models, with the names that reports give them."""
    for model in models.known():
        for module in model.modules():
            place = models.path_of(module)
            layer = class_name(module) if place is None else models.name_of(place)
            for key, tensor in chain(
                module.named_parameters(recurse=False), module.named_buffers(recurse=False)
            ):
                yield f"{layer}.{key}", tensor


def _earliest(origin: Origin) -> Origin:
    """For a NaN that was made from an infinity, return the infinity, unless that may be a mask."""
    infinity = origin.infinity
    if infinity is None:
        return origin
    is_masking = "softmax" in origin.location.operation or "attention" in origin.location.operation
    is_in_data = infinity.source.startswith(_BATCH) and "mask" not in infinity.source and not is_masking
    return infinity if is_in_data or not infinity.may_be_meant else origin


def _weights_and_buffers(models: Models) -> Iterator[tuple[Tensor, str]]:
    for name, tensor in named_tensors(models):
        kind = "weight" if isinstance(tensor, nn.Parameter) else "buffer"
        if not nn.parameter.is_lazy(tensor):
            yield tensor, f"the {kind} {name}"


def _data_of(recording: Recording) -> Iterator[tuple[Tensor, str]]:
    for step in recording.steps:
        args, kwargs = step.filled(each if isinstance(each, Tensor) else _COMPUTED for each in step.inputs)
        if step.module is None:
            data = [tensor for tensor in tensors_in((args, kwargs), _DEEPEST) if not tensor.requires_grad]
            yield from ((tensor, f"{_BATCH}of the loss, such as its targets") for tensor in data)
            continue
        model = class_name(step.module)
        yield from ((tensor, f"{_BATCH}of {model}") for tensor in tensors_in(args, _DEEPEST))
        for keyword, value in kwargs.items():
            yield from ((tensor, f"{_BATCH}`{keyword}` of {model}") for tensor in tensors_in(value, _DEEPEST))

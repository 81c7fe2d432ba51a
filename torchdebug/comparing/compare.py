"""`torchdebug.diff` itself."""

from typing import Any

import torch
from torch import nn

from torchdebug.comparing.calling import Model, attention_mask
from torchdebug.comparing.causes import dtype_name
from torchdebug.comparing.forcing import forcing
from torchdebug.comparing.judging import Judge, name_of
from torchdebug.comparing.layers import Layer
from torchdebug.comparing.measuring import coarsest, layer_tolerance
from torchdebug.comparing.pairing import Pairing
from torchdebug.comparing.recording import Recording, outputs_in, record
from torchdebug.memory import host
from torchdebug.reports.diff import Difference, DiffReport
from torchdebug.training.watch.hooks import outside_any_run

_LARGE_ERROR = 1e-2
_CERTAIN_KINDS = ("eps", "transposed", "dtype")


def diff(reference: nn.Module, candidate: nn.Module, /, *args: Any, **kwargs: Any) -> DiffReport:
    """Call both models on the same arguments, and report which layers differ and why, earliest first.

    Layers are paired by name, by their weights or by their order, and each of the candidate's is given the
    input that its partner had. The models may differ in device and dtype. They, the arguments and the random
    generators are left as they were.

    Raises `ValueError` if a model fails on the arguments, and `MemoryError` if the reference's activations
    would take more than half of the free main memory.
    """
    first = Model(reference, "reference")
    second = Model(candidate, "candidate")
    arguments = (args, kwargs)
    free = host.capacity() - host.used_by_others() - host.resident_size()
    with outside_any_run(), torch.no_grad():
        expected = record(first, second, arguments, host_limit=free // 2)
        actual = record(second, first, arguments)
        pairing = Pairing(expected.layers, actual.layers)
        judge = Judge(expected, actual, pairing, attention_mask(first.module, arguments))
        output_error = judge.output_error()
        output = second.call(arguments, first, forcing(second.module, pairing, judge))
        judge.check_end(outputs_in(output))
    cancelled = _cancelled(judge.differences, output_error)
    return DiffReport(
        differences=[each for each in judge.differences if each not in cancelled],
        pairs=judge.pairs,
        unpaired_reference=_names(pairing.unpaired(pairing.reference), "reference"),
        unpaired_candidate=_names(pairing.unpaired(pairing.candidate), "candidate"),
        cancelled=[each.layer for each in cancelled],
        output_error=output_error,
        dtypes=(_precision(expected), _precision(actual)),
    )


def _cancelled(differences: list[Difference], output_error: float | None) -> list[Difference]:
    """Return those that undo each other, as when a BatchNorm is folded into a convolution.

    A small difference may get lost on its way to the outputs. A large one that leaves no trace was undone.
    """
    if output_error is None or output_error > layer_tolerance(torch.float32):
        return []
    uncertain = [each for each in differences if each.kind not in _CERTAIN_KINDS]
    # An unloaded layer by itself is a fault, even where it has next to no effect yet.
    errors = [each.error or 0.0 for each in uncertain if each.kind != "unloaded"]
    return uncertain if max(errors, default=0.0) > _LARGE_ERROR else []


def _names(layers: list[Layer], role: str) -> list[str]:
    return list(dict.fromkeys(name_of(layer, role) for layer in layers))


def _precision(recording: Recording) -> str:
    """Under autocast, some layers compute in less than their weights have."""
    lowest = coarsest(layer.output.dtype for layer in recording.layers)
    return dtype_name(recording.model.dtype if lowest == torch.float32 else lowest)

"""A sequence layer that takes the batch for the sequence, for want of `batch_first=True`.

Data may really have the sequence first. It does not if the model's result has one row for each index of the
layer's dimension 0, and has lost dimension 1. A model with a result for each token cannot be judged.
"""

import weakref

from torch import nn

from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.gradients import shape_of
from torchdebug._torch_private.sequence import number_of
from torchdebug.training.events import Call
from torchdebug.training.observers.findings.check import Check
from torchdebug.training.observers.findings.sample import SampledBackward


class BatchFirst(Check):
    kind = "batch_first"

    def start(self) -> None:
        self._rows: int | None = None
        self._suspect: tuple[weakref.ref[nn.Module], weakref.ref[nn.Module], list[int]] | None = None
        self._model: weakref.ref[nn.Module] | None = None

    def layer_called(self, call: Call) -> None:
        layer = call.module
        first = next(tensors_in((call.args, call.kwargs), 3), None)
        if first is None or first.is_nested or not first.dim():
            return
        if call.is_outermost:
            self._model, self._rows = weakref.ref(layer), len(first)
        elif self._suspect is None and self._model and first.dim() == 3 and _has_sequence_first(layer):
            rows, length, _ = first.shape
            if rows == self._rows and rows != length and min(rows, length) > 1:
                self._suspect = self._model, weakref.ref(layer), list(first.shape)

    def before_sample(self, sample: SampledBackward) -> None:
        self.is_done = True
        if self._suspect is None or (layer := self._suspect[1]()) is None:
            return
        model, _, shape = self._suspect
        span = next((each for each in sample.spans if each.module() is model()), None)
        made = {number_of(node) or 0: node for node in sample.nodes}
        inside = [
            number for number in sorted(made, reverse=True) if span and span.start <= number < span.stop
        ]
        result = next(filter(None, (shape_of(made[number]) for number in inside)), ())
        if len(result) in (1, 2) and result[0] == shape[0] and shape[1] not in result:
            self.report(
                f"{self.names.module(layer)} gets {shape} and takes dimension 0 for the sequence, so it "
                f"mixes the {shape[0]} samples of the batch instead of the {shape[1]} positions. Create it "
                "with `batch_first=True`."
            )


def _has_sequence_first(layer: nn.Module) -> bool:
    if isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        layer = layer.self_attn
    return isinstance(layer, nn.MultiheadAttention | nn.RNNBase) and not layer.batch_first

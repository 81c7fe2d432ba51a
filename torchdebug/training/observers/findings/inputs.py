"""Checks of what the layers are given in the first forward."""

import weakref

from torch import Tensor, nn

from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.gradients import shape_of
from torchdebug._torch_private.graph import number_of
from torchdebug.training.events import Call
from torchdebug.training.observers.findings.check import Check, SampledBackward
from torchdebug.watched.readable import is_readable

_IMAGE_CHANNELS = (1, 3, 4)
_FLAT_IMAGE_SIZES = (28 * 28, 32 * 32, 3 * 32 * 32, 64 * 64, 3 * 64 * 64)


class RawImages(Check):
    """Images that reach the first layer with values from 0 to 255.

    A model may scale them itself, so it is the first layer with weights that counts, not the model's input.
    If a normalisation comes before the next such layer, their scale does not matter.
    """

    kind = "raw_images"

    def start(self) -> None:
        self._message: str | None = None

    def layer_called(self, call: Call) -> None:
        layer = call.module
        if self._message is None:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                self._look(layer, next(tensors_in(call.args, 1), None))
                self.is_done = self._message is None
        elif "Norm" in type(layer).__name__:
            self.is_done = True
        elif next(layer.parameters(recurse=False), None) is not None:
            self.report(self._message)

    def _look(self, layer: nn.Conv2d | nn.Linear, images: Tensor | None) -> None:
        if isinstance(layer, nn.Conv2d):
            is_image = layer.in_channels in _IMAGE_CHANNELS
        else:
            is_image = layer.in_features in _FLAT_IMAGE_SIZES
        if not (is_image and is_readable(images)) or images.requires_grad:
            return
        low = float(images.amin())
        high = float(images.amax())
        # Resized photographs are not whole numbers, but other data with three channels is rare.
        is_photograph = isinstance(layer, nn.Conv2d) and layer.in_channels == 3 and high > 250
        if low >= 0 and 128 <= high <= 255 and (is_photograph or not images[0].frac().any()):
            self._message = (
                f"{self.names.module(layer)} gets images with values from {low:.0f} to {high:.0f}, which "
                "makes the activations and gradients far too large. Divide them by 255, or normalise them."
            )

    def before_sampled_backward(self, sampled: SampledBackward) -> None:
        self.is_done = True
        if self._message is not None:
            self.report(self._message)


class BatchFirst(Check):
    """A sequence layer that takes the batch for the sequence, for want of `batch_first=True`.

    Data may really have the sequence first. It does not if the model's result has one row for each index of
    the layer's dimension 0, and has lost dimension 1. A model with a result for each token cannot be judged.
    """

    kind = "batch_first"

    def start(self) -> None:
        self._rows: int | None = None
        self._suspect: tuple[weakref.ref[nn.Module], weakref.ref[nn.Module], list[int]] | None = None
        """The model, its layer, and the shape of the layer's input."""
        self._model: weakref.ref[nn.Module] | None = None

    def layer_called(self, call: Call) -> None:
        layer = call.module
        first = next(tensors_in((call.args, call.kwargs), 3), None)
        if first is None or first.is_nested or not first.dim():
            return
        if call.is_outermost:
            self._model = weakref.ref(layer)
            self._rows = len(first)
        elif self._suspect is None and self._model and first.dim() == 3 and _has_sequence_first(layer):
            rows, length, _ = first.shape
            if rows == self._rows and rows != length and min(rows, length) > 1:
                self._suspect = self._model, weakref.ref(layer), list(first.shape)

    def before_sampled_backward(self, sampled: SampledBackward) -> None:
        self.is_done = True
        if self._suspect is None:
            return
        model, reference, shape = self._suspect
        layer = reference()
        call = next((each for each in sampled.owners.calls if each.owner() is model()), None)
        if layer is None or call is None:
            return
        by_number = {number_of(node): node for node in sampled.nodes}
        nodes = [by_number[number] for number in reversed(call.nodes) if number in by_number]
        result = next(filter(None, map(shape_of, nodes)), ())  # The last shape that the model made.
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

"""Images that reach the first layer with values from 0 to 255.

A model may scale them itself, so it is the first layer with weights that counts, not the model's input.
"""

from torch import nn

from torchdebug._introspect.tensors import tensors_in
from torchdebug.training.events import Call
from torchdebug.training.observers.findings.check import Check
from torchdebug.training.observers.findings.sample import SampledBackward
from torchdebug.training.observers.readback import is_readable

_CHANNELS = (1, 3, 4)
_FLATTENED = (28 * 28, 32 * 32, 3 * 32 * 32, 64 * 64, 3 * 64 * 64)
_LEAST_BRIGHTEST = 128


class RawImages(Check):
    kind = "raw_images"

    def layer_called(self, call: Call) -> None:
        layer = call.module
        images = next(tensors_in(call.args, 1), None)
        if not isinstance(layer, nn.Conv2d | nn.Linear):
            return
        self.is_done = True
        is_image = (
            layer.in_channels in _CHANNELS
            if isinstance(layer, nn.Conv2d)
            else layer.in_features in _FLATTENED
        )
        if not (is_image and is_readable(images)) or images.requires_grad:
            return
        low = float(images.amin())
        high = float(images.amax())
        # Resized photographs are not whole numbers, but other data with three channels is rare.
        is_photograph = isinstance(layer, nn.Conv2d) and layer.in_channels == 3 and high > 250
        if low >= 0 and _LEAST_BRIGHTEST <= high <= 255 and (is_photograph or not images[0].frac().any()):
            self.report(
                f"{self.names.module(layer)} gets images with values from {low:.0f} to {high:.0f}, which "
                "makes the activations and gradients far too large. Divide them by 255, or normalise them."
            )

    def after_sample(self, sample: SampledBackward) -> None:
        self.is_done = True

"""A GradScaler that skips every step, while its scale falls towards zero.

A healthy one skips steps too, at the start and now and then, until it finds a scale that works.
"""

import math

from torch.amp import GradScaler

from torchdebug.training.observers.findings.check import Check

_SKIPPED = 10
_COLLAPSED = 2**-4
_DELAY = 4


class ScaleCollapse(Check):
    kind = "scale_collapse"

    def start(self) -> None:
        self._scale = math.inf
        self._falls = 0

    def before_scaled_step(self, scaler: GradScaler) -> None:
        # Reading the scale waits for the device, so it is done only while no step has finite gradients.
        norms = [record.grad_norm for record in self.steps.history.records[-_DELAY:]]
        if not norms or any(norm is not None and math.isfinite(norm) for norm in norms):
            self._falls = 0
            return
        earlier = self._scale
        self._scale = scaler.get_scale()
        self._falls += self._scale < earlier
        if self._falls >= _SKIPPED and self._scale < _COLLAPSED:
            name = next(
                (f"`{name}`" for name, value in self.names.variables() if value is scaler), "The GradScaler"
            )
            self.report(
                f"{name} skips every update, and its scale has collapsed to {self._scale:.2g}: the "
                "gradients are NaN or infinite at any scale. Use bfloat16, or run without the scaler under "
                "`--trace --check-finite` to find the operation."
            )

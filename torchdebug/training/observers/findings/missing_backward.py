"""A loop that computes a loss and steps the optimizer, but never calls backward.

Gradient-free optimizers step without a backward too, so the optimizer must be one of torch's, which do
nothing without gradients. A loop may also set the gradients by hand, or start to learn only after some steps.
"""

from torch.optim import Optimizer

from torchdebug._torch_private.training import Backward
from torchdebug.training.events import Call
from torchdebug.training.observers.findings.check import Check, has_nonzero_gradient
from torchdebug.training.state.models import parameters_of

_LIBRARIES = ("torch.optim.", "bitsandbytes.", "transformers.")
# How many empty updates make it certain.
_AT_THE_END = 3
_WHILE_RUNNING = 50


class MissingBackward(Check):
    kind = "missing_backward"

    def start(self) -> None:
        self._has_run = False
        """Whether a model has run with gradients since the last update."""
        self._updates = 0
        self._name = ""

    def called(self, call: Call) -> None:
        self._has_run |= call.is_training

    def before_backward(self, backward: Backward) -> None:
        self.is_done = True

    def before_update(self, optimizer: Optimizer) -> None:
        needs_gradients = type(optimizer).__module__.startswith(_LIBRARIES)
        self.is_done = not needs_gradients or any(map(has_nonzero_gradient, parameters_of(optimizer)))
        if self.is_done or not self._has_run:
            return
        self._has_run = False
        self._updates += 1
        self._name = self._name or self.names.optimizer(optimizer)
        if self._updates == _WHILE_RUNNING:
            self._report()

    def run_ended(self, error: BaseException | None) -> None:
        if error is None and self._updates >= _AT_THE_END:
            self._report()

    def _report(self) -> None:
        self.report(
            f"`{self._name}` has stepped {self._updates} times and backward has never run, so there are no "
            f"gradients and the weights do not change. Call `loss.backward()` before `{self._name}.step()`."
        )

"""A loss whose graph reaches no weight.

Attacks and style transfer differentiate only an input too, but their optimizer, if any, then has a gradient.
"""

from torch import nn
from torch.autograd.function import FunctionCtx
from torch.optim import Optimizer

from torchdebug.training.observers.findings.check import Check
from torchdebug.training.observers.findings.names import line_of, users_place
from torchdebug.training.observers.findings.sample import SampledBackward
from torchdebug.training.state.models import parameters_of

_UPDATES = 3


class DetachedLoss(Check):
    kind = "detached_loss"

    def start(self) -> None:
        self._where: str | None = None
        self._updates = 0

    def before_sample(self, sample: SampledBackward) -> None:
        # Reentrant checkpointing hides weights behind a custom function.
        self.is_done = any(isinstance(each, nn.Parameter) for each in sample.weights) or any(
            isinstance(node, FunctionCtx) for node in sample.nodes
        )
        place = None if self.is_done else users_place()
        self._where = "" if place is None else f" ({line_of(place)})"

    def before_update(self, optimizer: Optimizer) -> None:
        weights = parameters_of(optimizer)
        self.is_done = any(each.grad is not None for each in weights)
        self._updates += self._where is not None
        if self._updates == _UPDATES and not self.is_done:
            advice = (
                "The graph was cut by `.detach()`, `.item()`, `argmax`, `torch.tensor(...)` or `no_grad`, "
                "and `requires_grad=True` does not mend it: compute the loss from the model's output "
                "itself."
                if any(each.requires_grad for each in weights)
                else "All its weights are frozen: call `requires_grad_(True)` on those to train."
            )
            self.report(
                f"The loss that backward starts from{self._where} reaches no weight, so "
                f"`{self.names.optimizer(optimizer)}` has no gradients. {advice}"
            )

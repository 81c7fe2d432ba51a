"""Training that goes on in eval mode after a validation.

A model may be trained in eval mode from the start, and a teacher or a critic may pass gradients on in it. So
the model must have been trained in training mode, been evaluated, and then be updated in eval mode.
"""

from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer

from torchdebug._introspect.weak import module_table
from torchdebug._util.text import listed
from torchdebug.training.events import Call
from torchdebug.training.observers.findings.check import Check, mode_effects
from torchdebug.training.state.models import parameters_of

_UPDATES = 3
_MOST_LOOKS = 20


@dataclass
class _SinceTraining:
    """What has happened to a model since its last call in training mode."""

    was_evaluated: bool = False
    has_run: bool = False
    updates: int = 0
    looks: int = 0


class EvalMode(Check):
    kind = "eval_mode"

    def start(self) -> None:
        self._models = module_table()
        """A `_SinceTraining` for each model, by identity: the hash of a torchmetrics module changes."""

    def called(self, call: Call) -> None:
        if call.module.training:
            if call.is_training:
                self._models[call.module] = _SinceTraining()
        elif (since := self._models.get(call.module)) is not None:
            since.has_run = call.is_training and since.was_evaluated
            since.was_evaluated |= not call.is_training

    def before_update(self, optimizer: Optimizer) -> None:
        for model, since in list(self._models.items()):
            if not since.has_run or since.looks > _MOST_LOOKS:
                continue
            since.looks += 1
            updated = {id(each) for each in parameters_of(optimizer) if each.grad is not None}
            if not updated.isdisjoint(map(id, model.parameters())):
                since.updates = since.updates + 1
                since.has_run = False
                if since.updates == _UPDATES and (effects := _forgotten_effects(model)):
                    name = self.names.expression(model)
                    harms = {"dropout": "dropout is off", "BatchNorm": "BatchNorm's statistics are frozen"}
                    self.report(
                        f"`{name}` is still in eval mode after its validation, so it trains while "
                        f"{listed([harms[each] for each in effects])}. Call `{name}.train()` after each "
                        "validation."
                    )


def _forgotten_effects(model: nn.Module) -> list[str]:
    """With any part put back in training mode, the rest is in eval mode on purpose."""
    return [] if any(each.training for each in model.modules()) else mode_effects(model, training=False)

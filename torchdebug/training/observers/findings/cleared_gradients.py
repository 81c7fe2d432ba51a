"""Gradients that are cleared between backward and the update.

A GAN clears gradients that it does not want too, but runs another backward before it updates those weights.
"""

import weakref
from itertools import islice

from torch.optim import Optimizer

from torchdebug._torch_private.graph import roots_of
from torchdebug._torch_private.training import Backward
from torchdebug.training.observers.findings.check import Check, has_nonzero_gradient
from torchdebug.training.observers.findings.sample import behind, is_weight_node, weights_in
from torchdebug.training.state.models import parameters_of

_UPDATES = 3
_FIRST_STEPS = 8
_FIRST_BACKWARDS = 256
_WITNESSES = 4


class ClearedGradients(Check):
    kind = "cleared_gradients"

    def start(self) -> None:
        self._filled: set[int] = set()
        """The ids of the weights nearest to the loss that had a gradient after the latest backward."""
        self._wasted: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def after_backward(self, backward: Backward) -> None:
        self.is_done = self.steps.count > _FIRST_STEPS or self.steps.backwards > _FIRST_BACKWARDS
        nearest = islice(filter(is_weight_node, behind(roots_of(backward.roots))), _WITNESSES)
        self._filled = {id(each) for each in weights_in(nearest) if has_nonzero_gradient(each)}

    def before_update(self, optimizer: Optimizer) -> None:
        weights = parameters_of(optimizer)
        if self._filled.isdisjoint(map(id, weights)):
            return
        self._filled -= set(map(id, weights))
        if any(map(has_nonzero_gradient, reversed(weights))):
            self._wasted[optimizer] = 0
            self.is_done = self.steps.count >= _UPDATES and not any(self._wasted.values())
            return
        self._wasted[optimizer] = self._wasted.get(optimizer, 0) + 1
        if self._wasted[optimizer] == _UPDATES:
            self.report(
                "The gradients are cleared between backward and "
                f"`{self.names.optimizer(optimizer)}.step()`, so the update learns nothing from the loss. "
                "Move `zero_grad()` before `backward()`."
            )

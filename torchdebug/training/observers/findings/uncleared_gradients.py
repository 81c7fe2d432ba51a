"""Gradients that are never cleared, so that each update uses the sum of all the earlier ones.

Accumulation and GANs also run backward onto old gradients, but clear them at some time between two updates.
"""

import weakref
from dataclasses import dataclass

from torch.optim import Optimizer

from torchdebug._torch_private.training import Backward
from torchdebug.training.observers.findings.check import Check, fingerprint, weight_with_id
from torchdebug.training.state.models import parameters_of

_UPDATES = 3
_FIRST_STEPS = 16
_MOST_BACKWARDS = 1000


@dataclass
class _Watch:
    """One weight's gradient, followed from update to update."""

    optimizer: "weakref.ref[Optimizer]"
    weight_id: int
    value: float | None
    updates: int = 0
    has_grown: bool = False

    def read(self) -> float | None:
        weight = weight_with_id(self.optimizer(), self.weight_id)
        return None if weight is None else fingerprint(weight.grad)


class UnclearedGradients(Check):
    kind = "uncleared_gradients"

    def start(self) -> None:
        self._watches: weakref.WeakKeyDictionary[Optimizer, _Watch | None] = weakref.WeakKeyDictionary()
        """None for an optimizer whose gradients have been cleared."""

    def before_backward(self, backward: Backward) -> None:
        all_cleared = bool(self._watches) and not any(self._watches.values())
        self.is_done = (
            all_cleared and self.steps.count > _FIRST_STEPS
        ) or self.steps.backwards > _MOST_BACKWARDS
        for optimizer, watch in list(self._watches.items()):
            if watch is not None and not (watch.value and watch.read() == watch.value):
                self._watches[optimizer] = None

    def after_backward(self, backward: Backward) -> None:
        for watch in filter(None, self._watches.values()):
            before = watch.value
            watch.value = watch.read()
            watch.has_grown |= watch.value != before

    def after_update(self, optimizer: Optimizer) -> None:
        if optimizer not in self._watches:
            if weights := [each for each in parameters_of(optimizer) if each.grad is not None]:
                self._watches[optimizer] = _Watch(
                    weakref.ref(optimizer), id(weights[-1]), fingerprint(weights[-1].grad)
                )
        elif (watch := self._watches[optimizer]) is not None:
            watch.value, watch.updates, watch.has_grown = watch.read(), watch.updates + watch.has_grown, False
            if watch.updates == _UPDATES and watch.value:
                name = self.names.optimizer(optimizer)
                self.report(
                    f"The gradients are not cleared between the updates of `{name}`, so each update uses "
                    f"the sum of all the gradients so far. Call `{name}.zero_grad()` after `{name}.step()`."
                )

    def rewound(self) -> None:
        for watch in filter(None, self._watches.values()):
            watch.value = watch.read()

"""Checks for a `zero_grad()` that is missing, or in the wrong place."""

import weakref
from dataclasses import dataclass
from itertools import islice

from torch.optim import Optimizer

from torchdebug._torch_private.graph import roots_of, walk
from torchdebug._torch_private.training import Backward
from torchdebug.training.observers.findings.check import Check, WeightRef, fingerprint, has_nonzero_gradient
from torchdebug.training.observers.findings.graph import weights_in
from torchdebug.training.state.models import parameters_of

_UPDATES = 3
# How many steps and backwards each check looks at.
_STEPS_FOR_UNCLEARED = 16
_BACKWARDS_FOR_UNCLEARED = 1000
_STEPS_FOR_CLEARED = 8
_BACKWARDS_FOR_CLEARED = 256
_NEAREST_WEIGHTS = 4


@dataclass
class _Watch:
    """One weight's gradient, followed from update to update."""

    weight: WeightRef
    value: float | None
    updates: int = 0
    """How many updates came after the gradient had grown."""
    has_grown: bool = False

    def read(self) -> float | None:
        weight = self.weight.get()
        return None if weight is None else fingerprint(weight.grad)


class UnclearedGradients(Check):
    """Gradients that are never cleared, so that each update uses the sum of all the earlier ones.

    Accumulation and GANs also run backward onto old gradients, but clear them at some time between two
    updates.
    """

    kind = "uncleared_gradients"

    def start(self) -> None:
        self._watches: weakref.WeakKeyDictionary[Optimizer, _Watch | None] = weakref.WeakKeyDictionary()
        """None for an optimizer whose gradients have been cleared."""

    def before_backward(self, backward: Backward) -> None:
        all_cleared = bool(self._watches) and not any(self._watches.values())
        is_healthy = all_cleared and self.steps.count > _STEPS_FOR_UNCLEARED
        self.is_done = is_healthy or self.steps.backwards > _BACKWARDS_FOR_UNCLEARED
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
                last = weights[-1]
                self._watches[optimizer] = _Watch(WeightRef(optimizer, id(last)), fingerprint(last.grad))
        elif (watch := self._watches[optimizer]) is not None:
            watch.value = watch.read()
            if watch.has_grown:
                watch.updates += 1
            watch.has_grown = False
            if watch.updates == _UPDATES and watch.value:
                name = self.names.optimizer(optimizer)
                self.report(
                    f"The gradients are not cleared between the updates of `{name}`, so each update uses "
                    f"the sum of all the gradients so far. Call `{name}.zero_grad()` after `{name}.step()`."
                )

    def rewound(self) -> None:
        for watch in filter(None, self._watches.values()):
            watch.value = watch.read()


class ClearedGradients(Check):
    """Gradients that are cleared between backward and the update.

    A GAN clears gradients that it does not want too, but runs another backward before it updates those
    weights.
    """

    kind = "cleared_gradients"

    def start(self) -> None:
        self._filled: set[int] = set()
        """The ids of the weights nearest to the loss that had a gradient after the latest backward."""
        self._wasted: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """How many updates in a row each optimizer has made with no gradient left."""

    def after_backward(self, backward: Backward) -> None:
        self.is_done = self.steps.count > _STEPS_FOR_CLEARED or self.steps.backwards > _BACKWARDS_FOR_CLEARED
        nearest = islice(weights_in(walk(roots_of(backward.roots))), _NEAREST_WEIGHTS)
        self._filled = {id(each) for each in nearest if has_nonzero_gradient(each)}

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

"""An optimizer whose weights get gradients, but that never steps.

A loop may update the weights by hand and use the optimizer only to clear gradients, so the weights must not
have changed. One of several optimizers may start late on purpose, so that is certain only when the run ends.
In eval mode, gradients are taken for their own sake, as for saliency maps or Fisher information.
"""

import weakref
from dataclasses import dataclass

from torch.amp import GradScaler
from torch.optim import Optimizer

from torchdebug.training.observers.findings.check import Check, SampledBackward, WeightRef, fingerprint
from torchdebug.training.state.models import parameters_of

# How many wasted gradients make it certain.
_AT_THE_END = 5
_WHILE_RUNNING = 20


@dataclass
class _Idle:
    """An optimizer that has not stepped, with the fingerprint of one of its weights."""

    name: str
    weight: WeightRef
    value: float | None
    wasted: int = 0
    """How often gradients were thrown away."""


class MissingStep(Check):
    kind = "missing_step"

    def start(self) -> None:
        self._idle: dict[int, _Idle] = {}
        """By the id of a weight, since a wrapper of the optimizer may be the one that clears."""
        self._working: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """The optimizers whose weights have been updated. `_stepped` has the ids of those weights."""
        self._stepped: set[int] = set()
        self._first: tuple[int, float | None] | None = None
        """The id and the fingerprint of a weight that the first backward reached."""
        self._has_scaler = False

    def after_sampled_backward(self, sampled: SampledBackward) -> None:
        if self._first is None and sampled.weights:
            modules = sampled.modules()
            self.is_done = bool(modules) and not any(module.training for module in modules)
            self._first = id(sampled.weights[0]), fingerprint(sampled.weights[0])

    def before_zero_grad(self, optimizer: Optimizer) -> None:
        if optimizer in self._working:
            return
        weights = parameters_of(optimizer)
        if not self._stepped.isdisjoint(map(id, weights)):
            self._working.add(optimizer)
            return
        weight = next((each for each in reversed(weights) if each.grad is not None), None)
        if weight is None:
            return
        if id(weight) not in self._idle:
            name = self.names.optimizer(optimizer)
            self._idle[id(weight)] = _Idle(name, WeightRef(optimizer, id(weight)), fingerprint(weight))
        idle = self._idle[id(weight)]
        idle.wasted += 1
        if idle.wasted == _WHILE_RUNNING and not (self._stepped or self._has_scaler):
            self._report_if_unchanged(idle)

    def before_scaled_step(self, scaler: GradScaler) -> None:
        self._has_scaler = True

    def before_update(self, optimizer: Optimizer) -> None:
        if optimizer not in self._working:
            self._working.add(optimizer)
            self._stepped.update(map(id, parameters_of(optimizer)))

    def run_ended(self, error: BaseException | None) -> None:
        if error is not None or self.steps.is_stopped or (self._has_scaler and not self._stepped):
            return
        for key, idle in self._idle.items():
            if idle.wasted >= _AT_THE_END and key not in self._stepped and not self.is_done:
                self._report_if_unchanged(idle)
        # Nothing calls the optimizer at all. One that has state is left over from earlier training.
        if not (self._stepped or self._idle) and self._first and self.steps.backwards >= _WHILE_RUNNING:
            weight_id, value = self._first
            for optimizer in self.state.models.optimizers():
                if not optimizer.state:
                    name = self.names.optimizer(optimizer)
                    self._report_if_unchanged(_Idle(name, WeightRef(optimizer, weight_id), value))

    def _report_if_unchanged(self, idle: _Idle) -> None:
        if idle.value is not None and fingerprint(idle.weight.get()) == idle.value:
            self.report(
                f"`{idle.name}` never steps: its weights get gradients, but have not changed. "
                f"Call `{idle.name}.step()` after `backward()`."
            )

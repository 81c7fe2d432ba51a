"""Weights that get gradients, but that no optimizer holds.

A teacher, a fixed critic or a backbone that is left out of the optimizer on purpose looks the same. So this
also needs a sign of an accident: layers in a plain list, or an optimizer whose own weights are not in use.
"""

import gc
import weakref
from collections import Counter

from torch import Tensor, nn
from torch.optim import Optimizer

from torchdebug._introspect.module_paths import modules_in, routes_to
from torchdebug._util.text import listed
from torchdebug.memory.census import among, family
from torchdebug.training.observers.findings.check import Check, fingerprint
from torchdebug.training.observers.findings.sample import SampledBackward
from torchdebug.training.state.models import parameters_of

_UPDATES = 3


class UntrainedWeights(Check):
    kind = "untrained_weights"

    def start(self) -> None:
        self._layers: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        """Those that have run and got gradients, in the order of their first call."""
        self._values: dict[int, float | None] = {}
        self._updates: Counter[int] = Counter()

    def after_sample(self, sample: SampledBackward) -> None:
        reached = set(map(id, sample.weights))
        for layer in (span.module() for span in sample.spans):
            if layer is not None and not reached.isdisjoint(map(id, _own(layer))):
                self._layers[layer] = None

    def before_update(self, optimizer: Optimizer) -> None:
        self._updates[id(optimizer)] += 1
        count = self._updates[id(optimizer)]
        self.is_done = count > 4 * _UPDATES
        if count not in (1, _UPDATES):
            return
        held = {id(each) for other in self.state.models.optimizers() for each in parameters_of(other)}
        left = [layer for layer in self._layers if held.isdisjoint(map(id, _own(layer)))]
        if not (left and self._describe(optimizer, left)):
            return
        if count == 1:
            self._values |= {id(layer): fingerprint(_own(layer)[0]) for layer in left}
            return
        # Weights that have changed are updated by hand, and another optimizer may be yet to step.
        others = (each for each in among(gc.get_objects(), family(Optimizer)) if "param_groups" in vars(each))
        held = {id(each) for other in others for each in parameters_of(other)}
        left = [
            layer for layer in left if held.isdisjoint(map(id, _own(layer))) and self._is_unchanged(layer)
        ]
        if left and (message := self._describe(optimizer, left)):
            self.report(message)

    def _is_unchanged(self, layer: nn.Module) -> bool:
        return (value := self._values.get(id(layer))) is not None and value == fingerprint(_own(layer)[0])

    def _describe(self, optimizer: Optimizer, left: list[nn.Module]) -> str | None:
        """Return the message, if there is a sign of an accident."""
        name = self.names.optimizer(optimizer)
        weights = parameters_of(optimizer)
        held = set(map(id, weights))
        models = list(self.state.models.trained().values())
        in_use = {id(each) for model in [*models, *self._layers] for each in model.parameters()}
        unused = [each for each in weights if each.grad is None and id(each) not in in_use]

        def never_change(layers: list[nn.Module]) -> str:
            names = listed([self.names.module(layer) for layer in layers], most=3)
            if len(layers) == 1:
                return f"{names} gets gradients but is in no optimizer, so it never changes."
            return f"{names} get gradients but are in no optimizer, so they never change."

        for model in sorted(models, key=lambda model: -len(list(model.parameters()))):
            inside = {id(each) for _, each in modules_in(model)}
            own = list(model.parameters())
            missing = [layer for layer in left if id(layer) in inside]
            if held.isdisjoint(map(id, own)):
                is_only_model = len(left) == len(self._layers) and not any(
                    each.grad is not None for each in weights
                )
                is_twin = [each.shape for each in unused if each.requires_grad] == [
                    each.shape for each in own if each.requires_grad
                ]
                if missing and unused and (is_only_model or is_twin):
                    label = self.names.module(model)
                    return (
                        f"`{name}` holds the weights of another model, not those of {label}, which never "
                        f"changes. If the model was built again, create `{name}` again after it."
                    )
            elif hidden := [
                each for each in left if id(each) not in inside and each.training and routes_to(each, model)
            ]:
                return (
                    f"{never_change(hidden)} A plain list or dict hides layers from `parameters()`: "
                    "use `nn.ModuleList` or `nn.ModuleDict`."
                )
            elif missing and unused:
                return (
                    f"{never_change(missing)} `{name}` holds weights that the model no longer has: "
                    "create it after replacing the layer."
                )
        return None


def _own(layer: nn.Module) -> list[Tensor]:
    return [each for each in layer.parameters(recurse=False) if each.requires_grad]

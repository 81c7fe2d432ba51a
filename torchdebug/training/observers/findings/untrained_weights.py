"""Weights that get gradients, but that no optimizer holds.

A teacher, a fixed critic or a backbone that is left out of the optimizer on purpose looks the same. So this
also needs a sign of an accident: layers in a plain list, or an optimizer whose own weights are not in use.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from torchdebug._introspect.module_paths import modules_in, routes_to
from torchdebug._util.text import listed
from torchdebug.memory.census import among, family
from torchdebug.training.observers.findings.check import Check, SampledBackward, fingerprint
from torchdebug.training.state.models import parameters_of

_UPDATES = 3


class UntrainedWeights(Check):
    kind = "untrained_weights"

    def start(self) -> None:
        self._layers: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        """The layers that have run and got gradients, in the order of their first call."""
        self._values: dict[int, float | None] = {}
        """By the id of a layer that is in no optimizer: its fingerprint at the first update."""
        self._updates: Counter[int] = Counter()

    def after_sampled_backward(self, sampled: SampledBackward) -> None:
        reached = set(map(id, sampled.weights))
        for layer in sampled.modules():
            if not reached.isdisjoint(map(id, _own_weights(layer))):
                self._layers[layer] = None

    def before_update(self, optimizer: Optimizer) -> None:
        self._updates[id(optimizer)] += 1
        count = self._updates[id(optimizer)]
        self.is_done = count > 4 * _UPDATES
        if count not in (1, _UPDATES):
            return
        left = _left_out(self._layers, self.state.models.optimizers())
        if not (left and self._describe(optimizer, left)):
            return
        if count == 1:
            self._values |= {id(layer): fingerprint(_own_weights(layer)[0]) for layer in left}
            return
        # Weights that have changed are updated by hand, and another optimizer may be yet to step.
        others = (each for each in among(gc.get_objects(), family(Optimizer)) if "param_groups" in vars(each))
        left = [layer for layer in _left_out(left, others) if self._is_unchanged(layer)]
        if left and (message := self._describe(optimizer, left)):
            self.report(message)

    def _is_unchanged(self, layer: nn.Module) -> bool:
        value = self._values.get(id(layer))
        return value is not None and value == fingerprint(_own_weights(layer)[0])

    def _describe(self, optimizer: Optimizer, left: list[nn.Module]) -> str | None:
        """Return the message, if there is a sign that the layers in `left` were left out by accident."""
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
                has_gradients = any(each.grad is not None for each in weights)
                is_only_model = len(left) == len(self._layers) and not has_gradients
                is_twin = _trained_shapes(unused) == _trained_shapes(own)
                if missing and unused and (is_only_model or is_twin):
                    label = self.names.module(model)
                    return (
                        f"`{name}` holds the weights of another model, not those of {label}, which never "
                        f"changes. If the model was built again, create `{name}` again after it."
                    )
                continue
            outside = [layer for layer in left if id(layer) not in inside]
            if hidden := [layer for layer in outside if layer.training and routes_to(layer, model)]:
                return (
                    f"{never_change(hidden)} A plain list or dict hides layers from `parameters()`: "
                    "use `nn.ModuleList` or `nn.ModuleDict`."
                )
            if missing and unused:
                return (
                    f"{never_change(missing)} `{name}` holds weights that the model no longer has: "
                    "create it after replacing the layer."
                )
        return None


def _left_out(layers: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> list[nn.Module]:
    held = {id(each) for optimizer in optimizers for each in parameters_of(optimizer)}
    return [layer for layer in layers if held.isdisjoint(map(id, _own_weights(layer)))]


def _trained_shapes(weights: Iterable[Tensor]) -> list[tuple[int, ...]]:
    return [each.shape for each in weights if each.requires_grad]


def _own_weights(layer: nn.Module) -> list[Tensor]:
    return [each for each in layer.parameters(recurse=False) if each.requires_grad]

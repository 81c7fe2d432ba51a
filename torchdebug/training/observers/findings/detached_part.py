"""A part of the model that runs and is in the optimizer, but is cut off from the loss.

An unused pooler or auxiliary head gets no gradient either. What shows a cut is that no layer gets one until
a layer is handed a new tensor with no graph behind it.
"""

import weakref
from collections import Counter

from torch import nn
from torch.optim import Optimizer

from torchdebug._introspect.module_paths import modules_in
from torchdebug._introspect.tensors import tensors_in
from torchdebug._util.text import listed
from torchdebug.recompute.saved import plain_storage
from torchdebug.training.events import Call
from torchdebug.training.observers.findings.check import Check
from torchdebug.training.observers.findings.sample import SampledBackward
from torchdebug.training.state.models import parameters_of

_UPDATES = 3


class DetachedPart(Check):
    kind = "detached_part"

    def start(self) -> None:
        self._calls: list[tuple[weakref.ref[nn.Module], bool]] = []
        """The layers with weights, and whether each was given a new tensor with no graph."""
        self._inputs: weakref.WeakSet[object] = weakref.WeakSet()
        """The storages that such layers were given, and those that the first module was."""
        self._cut: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()
        """For each suspect, the layer after the cut."""
        self._reached: set[int] = set()
        self._updates: Counter[int] = Counter()

    def layer_called(self, call: Call) -> None:
        inputs = [each for each in tensors_in((call.args, call.kwargs), 3) if each.is_floating_point()]
        storages = [each for each in map(plain_storage, inputs) if each is not None]
        has_weights = any(each.requires_grad for each in call.module.parameters(recurse=False))
        if has_weights:
            is_new = any(each not in self._inputs for each in storages)
            self._calls.append(
                (weakref.ref(call.module), is_new and not any(each.requires_grad for each in inputs))
            )
        if has_weights or not self._calls:
            self._inputs.update(storages)

    def after_sample(self, sample: SampledBackward) -> None:
        self._reached.update(map(id, sample.weights))
        waiting: list[nn.Module] = []
        for reference, follows_cut in self._calls:
            if (layer := reference()) is None:
                continue
            if self._reached.isdisjoint(map(id, layer.parameters(recurse=False))):
                waiting.append(layer)
                continue
            # A layer like the first one starts a copy of the network, as in a student after its teacher.
            if follows_cut and waiting and _shapes(layer) != _shapes(waiting[0]):
                self._cut.update(dict.fromkeys(waiting, reference))
            break
        self.rewound()

    def rewound(self) -> None:
        self._calls, self._inputs = [], weakref.WeakSet()

    def before_update(self, optimizer: Optimizer) -> None:
        self._updates[id(optimizer)] += 1
        self.is_done = self._updates[id(optimizer)] > 4 * _UPDATES
        if self._updates[id(optimizer)] != _UPDATES or not self._cut:
            return
        starved = {id(each) for each in parameters_of(optimizer) if each.grad is None} - self._reached
        layers = [each for each in self._cut if starved.issuperset(map(id, each.parameters(recurse=False)))]
        if layers and (after := self._cut[layers[0]]()) is not None:
            parts = [self.names.module(each) for each in self._whole_parts(layers, starved)]
            subject = (
                f"{parts[0]} runs but gets" if len(parts) == 1 else f"{listed(parts, most=3)} run but get"
            )
            self.report(
                f"{subject} no gradient: the graph is cut before {self.names.module(after)}. Look there for "
                "`.detach()`, `.data`, `.numpy()` or `torch.tensor(...)`. To freeze a part on purpose, use "
                "`requires_grad_(False)`."
            )

    def _whole_parts(self, layers: list[nn.Module], starved: set[int]) -> list[nn.Module]:
        """Return the largest modules around these layers that have no gradient at all."""
        parts = []
        left = set(map(id, layers))
        for module in (
            each for model in self.state.models.trained().values() for _, each in modules_in(model)
        ):
            inside = {id(each) for _, each in modules_in(module)}
            if inside & left and starved.issuperset(map(id, module.parameters())):
                parts.append(module)
                left -= inside
        return parts or layers


def _shapes(layer: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(each.shape) for each in layer.parameters(recurse=False)]

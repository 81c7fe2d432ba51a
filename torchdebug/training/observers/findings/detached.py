"""Checks for a graph that has been cut, so that backward reaches none of the weights, or only some."""

import weakref
from collections import Counter

from torch import nn
from torch.autograd.function import FunctionCtx
from torch.optim import Optimizer

from torchdebug._introspect.module_paths import modules_in
from torchdebug._introspect.tensors import tensors_in
from torchdebug._util.text import listed
from torchdebug.recompute.saved import plain_storage
from torchdebug.training.events import Call
from torchdebug.training.observers.findings.check import Check, SampledBackward
from torchdebug.training.observers.findings.names import line_of, users_place
from torchdebug.training.state.models import parameters_of

_UPDATES = 3


class DetachedLoss(Check):
    """A loss whose graph reaches no weight.

    Attacks and style transfer differentiate only an input too, but their optimizer, if any, then has a
    gradient.
    """

    kind = "detached_loss"

    def start(self) -> None:
        self._where: str | None = None
        self._updates = 0

    def before_sampled_backward(self, sampled: SampledBackward) -> None:
        has_weights = any(isinstance(each, nn.Parameter) for each in sampled.weights)
        # Reentrant checkpointing hides weights behind a custom function.
        self.is_done = has_weights or any(isinstance(node, FunctionCtx) for node in sampled.nodes)
        place = None if self.is_done else users_place()
        self._where = "" if place is None else f" ({line_of(place)})"

    def before_update(self, optimizer: Optimizer) -> None:
        weights = parameters_of(optimizer)
        self.is_done = any(each.grad is not None for each in weights)
        if self.is_done or self._where is None:
            return
        self._updates += 1
        if self._updates == _UPDATES:
            advice = "All its weights are frozen: call `requires_grad_(True)` on those to train."
            if any(each.requires_grad for each in weights):
                advice = (
                    "The graph was cut by `.detach()`, `.item()`, `argmax`, `torch.tensor(...)` or "
                    "`no_grad`, and `requires_grad=True` does not mend it: compute the loss from the "
                    "model's output itself."
                )
            self.report(
                f"The loss that backward starts from{self._where} reaches no weight, so "
                f"`{self.names.optimizer(optimizer)}` has no gradients. {advice}"
            )


class DetachedPart(Check):
    """A part of the model that runs and is in the optimizer, but is cut off from the loss.

    An unused pooler or auxiliary head gets no gradient either. What shows a cut is that no layer gets one
    until a layer is handed a new tensor with no graph behind it.
    """

    kind = "detached_part"

    def start(self) -> None:
        self._calls: list[tuple[weakref.ref[nn.Module], bool]] = []
        """The layers with weights, and whether each was given a new tensor with no graph."""
        self._inputs: weakref.WeakSet[object] = weakref.WeakSet()
        """The storages that such layers were given, and those that the first module was."""
        self._cut: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()
        """For each suspect, the layer after the cut."""
        self._reached: set[int] = set()
        """The ids of the weights that any sampled backward has reached."""
        self._updates: Counter[int] = Counter()

    def layer_called(self, call: Call) -> None:
        inputs = [each for each in tensors_in((call.args, call.kwargs), 3) if each.is_floating_point()]
        storages = [each for each in map(plain_storage, inputs) if each is not None]
        has_weights = any(each.requires_grad for each in call.module.parameters(recurse=False))
        if has_weights:
            is_new = any(each not in self._inputs for each in storages)
            follows_cut = is_new and not any(each.requires_grad for each in inputs)
            self._calls.append((weakref.ref(call.module), follows_cut))
        if has_weights or not self._calls:
            self._inputs.update(storages)

    def after_sampled_backward(self, sampled: SampledBackward) -> None:
        self._reached.update(map(id, sampled.weights))
        unreached: list[nn.Module] = []
        for reference, follows_cut in self._calls:
            if (layer := reference()) is None:
                continue
            if self._reached.isdisjoint(_own_ids(layer)):
                unreached.append(layer)
                continue
            # A layer like the first one starts a copy of the network, as in a student after its teacher.
            if follows_cut and unreached and _shapes(layer) != _shapes(unreached[0]):
                self._cut.update(dict.fromkeys(unreached, reference))
            break
        self.rewound()

    def rewound(self) -> None:
        self._calls = []
        self._inputs = weakref.WeakSet()

    def before_update(self, optimizer: Optimizer) -> None:
        self._updates[id(optimizer)] += 1
        self.is_done = self._updates[id(optimizer)] > 4 * _UPDATES
        if self._updates[id(optimizer)] != _UPDATES or not self._cut:
            return
        no_gradient = {id(each) for each in parameters_of(optimizer) if each.grad is None} - self._reached
        layers = [each for each in self._cut if _own_ids(each) <= no_gradient]
        after = self._cut[layers[0]]() if layers else None
        if after is not None:
            parts = [self.names.module(each) for each in self._whole_parts(layers, no_gradient)]
            verbs = "runs but gets" if len(parts) == 1 else "run but get"
            subject = f"{listed(parts, most=3)} {verbs}"
            self.report(
                f"{subject} no gradient: the graph is cut before {self.names.module(after)}. Look there for "
                "`.detach()`, `.data`, `.numpy()` or `torch.tensor(...)`. To freeze a part on purpose, use "
                "`requires_grad_(False)`."
            )

    def _whole_parts(self, layers: list[nn.Module], no_gradient: set[int]) -> list[nn.Module]:
        """Return the largest modules around these layers that have no gradient at all."""
        parts = []
        left = set(map(id, layers))
        for model in self.state.models.trained().values():
            for _, module in modules_in(model):
                inside = {id(each) for _, each in modules_in(module)}
                if inside & left and no_gradient.issuperset(map(id, module.parameters())):
                    parts.append(module)
                    left -= inside
        return parts or layers


def _own_ids(layer: nn.Module) -> set[int]:
    return set(map(id, layer.parameters(recurse=False)))


def _shapes(layer: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(each.shape) for each in layer.parameters(recurse=False)]

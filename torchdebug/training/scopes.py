"""Which checkpoint scope, if any, opens around a module call."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from torchdebug._torch_private.compiler import is_compiled
from torchdebug._torch_private.distributed import is_sharded
from torchdebug.recompute.hooks import why_unavailable
from torchdebug.recompute.offload import Offloader
from torchdebug.recompute.planner import Planner
from torchdebug.recompute.policy import Policy
from torchdebug.recompute.profiles import Call
from torchdebug.recompute.scope import open_scope
from torchdebug.training.models import is_plain_layer, tensors_in
from torchdebug.training.monitor import Monitor

_DEEPEST = 4
_COMPILED = "Compiled or scripted modules run untouched, with no checkpointing."


class Scopes:
    def __init__(self, mode: str, monitor: Monitor, note: Callable[[str], None]) -> None:
        self.mode = mode
        self.offloads = False
        self.spared = 0
        self._monitor, self._note = monitor, note
        self._planner = Planner(monitor.allocated, monitor.budget)
        self._all, self._offloader = Policy(), Offloader()
        self._refusals: WeakKeyDictionary[nn.Module, str | None] = WeakKeyDictionary()
        self.is_planning = False
        self.could_open = self.has_refused = False

    def around(
        self, module: nn.Module, args: Any, kwargs: Any, *, is_chosen: bool
    ) -> AbstractContextManager[None]:
        if self.mode == "off" or not self._suits(module, is_chosen):
            return self._offloader.without_recomputing() if self.offloads else nullcontext()
        self.could_open = True
        if self.mode == "all":
            return open_scope(self._offloader if self.offloads else self._all)
        weights = (each for each in module.parameters() if each.requires_grad)
        has_gradients = getattr(next(weights, None), "grad", None) is not None
        sizes = tuple(size for tensor in tensors_in((args, kwargs), _DEEPEST) for size in _sizes(tensor))
        if not self._planner.wants_scope(Call((id(module), has_gradients), sizes), lambda: _to_come(module)):
            return nullcontext()
        self._monitor.measure()
        self.is_planning = True
        return open_scope(self._planner)

    def after_backward(self) -> None:
        if self.mode == "fit" and self._monitor.is_exact:
            self._planner.learn(self._monitor.meter.read().peak)
        policies = (self._all, self._offloader, self._planner)
        spared = sum(policy.spared for policy in policies)
        # A plan's first steps are cautious, so it is the latest that tells.
        self.spared = spared if self.mode == "fit" else max(self.spared, spared)
        self.forget_pass()

    def forget_pass(self) -> None:
        self._planner.forget_pass()
        self._all.spared = self._offloader.spared = self._planner.spared = 0

    def _suits(self, module: nn.Module, is_chosen: bool) -> bool:
        if not is_chosen and is_plain_layer(module):
            return False
        if module not in self._refusals:
            self._refusals[module] = refusal = _refusal(module)
            self.has_refused |= refusal is not None
            for sentence in [refusal] if refusal else _hints(module):
                self._note(sentence)
        return self._refusals[module] is None


def _refusal(module: nn.Module) -> str | None:
    if is_compiled(module):
        return _COMPILED
    if is_sharded(module):
        return "Sharded models run untouched, with no checkpointing: their weights are gone by backward."
    return why_unavailable()


def _hints(module: nn.Module) -> Iterator[str]:
    attributes = [vars(each) for each in module.modules()]
    if any(map(is_compiled, module.modules())):
        yield _COMPILED
    if any(each.get("gradient_checkpointing") is True for each in attributes):
        yield "The model's own gradient checkpointing is on, which leaves little for ours to save."
    elif any(_keeps_cache(each.get("config")) for each in attributes):
        yield "The model's config has use_cache=True: a key-value cache outlives checkpointing; turn it off."


def _keeps_cache(config: object) -> bool:
    settings = getattr(config, "__dict__", {})
    return settings.get("use_cache") is True and settings.get("is_decoder", True) is not False


def _to_come(module: nn.Module) -> int:
    return sum(each.nbytes for each in module.parameters() if each.requires_grad and each.grad is None)


def _sizes(tensor: Tensor) -> tuple[int, ...]:
    return (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)

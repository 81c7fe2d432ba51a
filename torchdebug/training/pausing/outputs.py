"""Watching the outputs of the modules that `--break 'GLOB > X'` names."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchdebug._introspect.module_paths import modules_in
from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.compiler import is_compiled
from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.transforms import is_transformed
from torchdebug.recompute.saved import plain_storage
from torchdebug.training.options import OutputBound
from torchdebug.training.state.models import Models

_DEEPEST = 3


class OutputWatch:
    """Notes each watched module's largest output on the device, and reads them all once a step."""

    def __init__(self, bounds: Sequence[OutputBound], models: Models) -> None:
        self._bounds = bounds
        self._models = models
        self._largest: dict[tuple[OutputBound, str], Tensor] = {}
        """By the bound and the module's name, in the order in which the modules returned."""
        self._passed: set[OutputBound] = set()
        """The bounds that the last step passed too. They pause again only after a step within them."""
        self._has_watched: set[OutputBound] = set()

    @contextmanager
    def around(self, model: nn.Module) -> Iterator[None]:
        """Watch one call of `model`. Hooks that stayed on it would be copied and saved with it."""
        compiled: set[int] = set()
        with ExitStack() as hooks:
            for _, module in modules_in(model):
                if id(module) in compiled or is_compiled(module):
                    compiled.update(map(id, module.children()))
                    continue
                for bound in self._bounds:
                    if self._models.matches(module, bound.glob):
                        hooks.enter_context(module.register_forward_hook(partial(self._note, bound)))
            yield

    def check(self) -> list[str]:
        """Return a sentence for each bound that has newly been passed, on the first module that did it."""
        largest = self._largest
        self._largest = {}
        sentences: dict[OutputBound, str] = {}
        for (bound, name), scalar in largest.items():
            value = float(scalar)
            if math.isnan(value):
                sentences.setdefault(bound, f"The output of {name} has a NaN.")
            elif value > bound.bound or math.isinf(value):
                sentences.setdefault(
                    bound, f"The output of {name} reached {value:.4g}, over {bound.bound:g}."
                )
        passed_before = self._passed
        self._passed = set(sentences)
        return [sentence for bound, sentence in sentences.items() if bound not in passed_before]

    def forget_step(self) -> None:
        self._largest = {}

    def never_seen(self) -> list[str]:
        """Return the patterns of which no module has given an output."""
        return [bound.glob for bound in self._bounds if bound not in self._has_watched]

    def _note(self, bound: OutputBound, module: nn.Module, args: Any, output: object) -> None:
        place = self._models.path_of(module)
        if place is None or is_transformed():
            return
        key = bound, self._models.name_of(place)
        for tensor in tensors_in(output, _DEEPEST):
            if plain_storage(tensor) is None or not tensor.is_floating_point() or not tensor.numel():
                continue
            self._has_watched.add(bound)
            with unobserved():
                largest = torch.linalg.vector_norm(tensor, math.inf).float()
                earlier = self._largest.get(key, largest)
                self._largest[key] = torch.maximum(earlier, largest.to(earlier.device))

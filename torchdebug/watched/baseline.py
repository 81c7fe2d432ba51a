"""What the user's code at a prompt, or in a pause, did to a program that is about to go on."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from torchdebug._introspect.layer_names import find_models, layer_name
from torchdebug._introspect.module_paths import modules_in
from torchdebug._introspect.peek import attribute, is_a
from torchdebug._introspect.reachable import reached
from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.module_calls import tensors_of
from torchdebug._torch_private.sharing import version
from torchdebug._torch_private.storages import gradient_of
from torchdebug._torch_private.training import is_batch_norm
from torchdebug._util.randomness import GENERATORS, Randomness
from torchdebug._util.text import listed, printable
from torchdebug.recompute.saved import plain_storage

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_NAMES = 2

_Fingerprints = dict[str, dict[str, object]]
"""For weights, gradients and buffers: a value for each name, which changes when the tensor does."""


class Baseline:
    """The state of the models, optimizers and random generators that some variables lead to.

    What looking changes by accident is put back: the generators, train or eval mode, and the statistics that
    a call adds to BatchNorm. Anything else is taken to be meant, and is only reported.
    """

    def __init__(self, variables: Mapping[str, object]) -> None:
        self._models = find_models(reached(variables, nn.Module).items())
        self._optimizers = list(reached(variables, Optimizer).values())
        self._randomness = Randomness(_generators_in(variables))
        modules = [module for model in self._models.values() for _, module in modules_in(model)]
        self._modes = [(module, module.training) for module in modules]
        self._statistics = [_Statistics(module) for module in modules if _keeps_statistics(module)]
        self._rates = self._read_rates()
        self._fingerprints = self._read_fingerprints()

    def restore(self, also_changed: Iterable[str] = ()) -> str:
        """Put back what looking changes. Return a line on that and on other changes, or "" if none."""
        self._randomness.restore()
        put_back = []
        if any(module.training != mode for module, mode in self._modes):
            put_back.append("train or eval mode")
            for module, mode in self._modes:
                module.training = mode
        called = [each for each in self._statistics if each.was_only_called()]
        if called:
            put_back.append("the BatchNorm buffers that a call had updated")
            for statistics in called:
                statistics.restore()
        changed = [*self._changed_tensors(), *self._changed_rates(), *also_changed]
        sentences = []
        if changed:
            sentences.append(f"Changed while paused: {'; '.join(changed)}.")
        if put_back:
            sentences.append(f"Put back: {' and '.join(put_back)}.")
        return printable(" ".join(sentences))

    def _changed_tensors(self) -> list[str]:
        changes = []
        for kind, now in self._read_fingerprints().items():
            before = self._fingerprints[kind]
            names = [name for name in before | now if before.get(name) != now.get(name)]
            if names:
                changes.append(f"{kind} ({listed(names, most=_MOST_NAMES)})")
        return changes

    def _changed_rates(self) -> list[str]:
        for before, now in zip(self._rates, self._read_rates(), strict=False):
            if before != now:
                return [f"the learning rate ({before:.3g} to {now:.3g})"]
        return []

    def _read_rates(self) -> list[float]:
        groups = [group for each in self._optimizers for group in vars(each).get("param_groups", ())]
        return [float(group["lr"]) for group in groups if group.get("lr") is not None]

    def _read_fingerprints(self) -> _Fingerprints:
        found: _Fingerprints = {"weights": {}, "gradients": {}, "buffers": {}}
        is_ambiguous = len(self._models) > 1
        for variable, model in self._models.items():
            for path, module in modules_in(model):
                layer = layer_name(variable, path, is_ambiguous=is_ambiguous)
                for key, tensor in tensors_of(module).items():
                    name = f"{layer}.{key}"
                    kind = "weights" if isinstance(tensor, nn.Parameter) else "buffers"
                    found[kind][name] = _fingerprint(tensor)
                    gradient = gradient_of(tensor)
                    if gradient is not None:
                        found["gradients"][name] = _fingerprint(gradient)
        return found


class _Statistics:
    """A copy of one BatchNorm's running mean, running variance and count of batches."""

    def __init__(self, module: Any) -> None:
        self._mean = module.running_mean
        self._version = version(self._mean)
        self._count = module.num_batches_tracked
        self._count_before = _fingerprint(self._count)
        with unobserved():
            self._copies = [(each, each.clone()) for each in (self._mean, module.running_var, self._count)]

    def was_only_called(self) -> bool:
        """Its kernel bumps no version of the mean, unlike `load_state_dict` or an edit."""
        return _fingerprint(self._count) != self._count_before and version(self._mean) == self._version

    def restore(self) -> None:
        for buffer, before in self._copies:
            buffer.data.copy_(before)


def _keeps_statistics(module: nn.Module) -> bool:
    if not is_batch_norm(module):
        return False
    buffers = [attribute(module, name) for name in ("running_mean", "running_var", "num_batches_tracked")]
    return all(type(buffer) is Tensor and not buffer.is_inference() for buffer in buffers)


def _generators_in(variables: Mapping[str, object]) -> list[object]:
    """Return the generators among the variables, and those by which their DataLoaders shuffle."""
    candidates = list(variables.values())
    for loader in reached(variables, DataLoader).values():
        candidates += [attribute(loader, "generator"), attribute(attribute(loader, "sampler"), "generator")]
    return [each for each in candidates if is_a(each, *GENERATORS)]


def _fingerprint(tensor: Tensor) -> object:
    """Sum the bits, to see the smallest change, and the values, to see changes of sign that cancel in those.

    A version counter would miss writes through `.data`. This waits for the device, and copies nothing.
    """
    storage = plain_storage(tensor)
    if storage is None or not storage.nbytes() or tensor.itemsize not in _INTEGERS:
        return _version(tensor)
    integers = _INTEGERS[tensor.itemsize]
    try:
        with unobserved():
            bits = tensor.view(integers).sum(dtype=integers).item()
            has_signs = tensor.is_floating_point() and tensor.itemsize > 1
            return bits, repr(tensor.sum().item()) if has_signs else None
    except RuntimeError:  # The device is broken or full, and the user must still get their prompt.
        return _version(tensor)


def _version(tensor: Tensor) -> int | None:
    """A tensor that was made under `inference_mode` has none. Nor has a lazy layer's weight."""
    return None if nn.parameter.is_lazy(tensor) or tensor.is_inference() else version(tensor)

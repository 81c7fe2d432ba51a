"""Noting the layers that a model calls, in order."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchdebug._introspect.tensors import tensors_by_path
from torchdebug._util.oom import out_of_memory
from torchdebug._util.sizes import format_size
from torchdebug.comparing.calling import Model
from torchdebug.comparing.layers import (
    Layer,
    attention_weights,
    find_layers,
    inputs_of,
    is_attention,
    is_plain,
    oriented,
    plain_tensors,
    project,
)
from torchdebug.watched.hooks import Arguments, LayerCall, watching

_MOST_OUTPUT_ITEMS = 10_000


@dataclass
class Recording:
    model: Model
    layers: list[Layer]
    outputs: dict[str, Tensor]
    """The tensors that the model returned, on the host."""
    modules_after: dict[str, nn.Module]
    is_random_after: bool
    """As `Layer` has them, for what came after the last layer."""


def record(model: Model, other: Model, arguments: Arguments, *, host_limit: int | None = None) -> Recording:
    """Call `model`. With a `host_limit`, keep its layers' inputs and outputs, and otherwise their shapes."""
    recorder = _Recorder(model, host_limit)
    watcher = watching(model.module, before=recorder.before, after=recorder.after)
    try:
        output = model.call(arguments, other, watcher)
    except Exception as error:
        if not recorder.has_started or isinstance(error, MemoryError) or out_of_memory(error):
            raise
        raise ValueError(
            f"the {model.role} failed on these arguments, with {type(error).__name__}: {error}\n"
            "Both models get the same arguments. If one needs others, wrap it in an nn.Module whose "
            "forward converts them."
        ) from error
    return Recording(model, recorder.layers, outputs_in(output), recorder.modules, recorder.is_random_after)


def outputs_in(output: object) -> dict[str, Tensor]:
    """Return the tensors in what a model returned, on the host, by paths such as `['logits']`."""
    found, _ = tensors_by_path(output, _MOST_OUTPUT_ITEMS)
    return {path: tensor.detach().cpu() for path, tensor in found if is_plain(tensor)}


class _Recorder:
    def __init__(self, model: Model, host_limit: int | None) -> None:
        self.layers: list[Layer] = []
        self.modules: dict[str, nn.Module] = {}
        self.has_started = False
        self.is_random_after = False
        self._device = model.device
        self._host_limit = host_limit
        self._kept_bytes = 0
        self._weights = find_layers(model.module)
        self._calls: Counter[str] = Counter()
        self._started: dict[str, list[Layer]] = {}
        self._random_state = self._read_random_state()

    def before(self, call: LayerCall) -> None:
        self.has_started = True
        if call.path not in self._weights:
            self.modules[call.path] = call.module
            return
        inputs = inputs_of(call)
        is_split = is_attention(call.module)
        parts = attention_weights(call.module) if is_split else {"": self._weights[call.path]}
        layers = []
        for part, weights in parts.items():
            layer = Layer(call.path, call.module, self._calls[call.path], weights, None, [], part=part)
            if part in inputs:
                layer.input = self._keep(inputs[part])
                layer.source = repr(inputs[part].sum().item())
                if is_split:
                    layer.outputs = [self._keep(project(weights, inputs[part]))]
            layers.append(layer)
        layers[0].modules_before = self.modules
        layers[0].is_random_before = self._has_drawn()
        self.modules = {}
        self._calls[call.path] += 1
        self._started[call.path] = layers

    def after(self, call: LayerCall, output: Any) -> None:
        if call.path not in self._started:
            self.modules[call.path] = call.module
            if not call.path:
                self.is_random_after = self._has_drawn()
            return
        layers = self._started.pop(call.path)
        outputs = plain_tensors(output)
        if not outputs:
            return
        last = layers[-1]
        last.outputs = [self._keep(each) for each in outputs]
        last.is_random_inside = self._has_drawn()
        if last.input is not None and not isinstance(call.module, nn.Linear):
            last.weights = oriented(last.weights, inputs_of(call)[""], outputs[0])
        self.layers += layers

    def _keep(self, tensor: Tensor) -> Tensor:
        if self._host_limit is None:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        self._kept_bytes += tensor.nbytes
        if self._kept_bytes > self._host_limit:
            raise MemoryError(
                f"the reference's activations need more than {format_size(self._host_limit)}, which is half "
                "of the free main memory. Compare the models on a smaller batch or a shorter sequence."
            )
        return tensor.detach().to("cpu", copy=True)

    def _has_drawn(self) -> bool:
        """Return whether random numbers were drawn since this was last asked."""
        before = self._random_state
        self._random_state = self._read_random_state()
        return not torch.equal(before, self._random_state)

    def _read_random_state(self) -> Tensor:
        if self._device.type == "cpu":
            return torch.get_rng_state()
        state: Tensor = torch.get_device_module(self._device).get_rng_state(self._device)
        return state

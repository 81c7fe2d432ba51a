"""Calling the candidate with the reference's activations put in place of its own, layer by layer."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from torchdebug._introspect.tensors import map_tensors
from torchdebug.comparing.judging import Judge
from torchdebug.comparing.layers import Layer, inputs_of, is_attention, plain_tensors, project
from torchdebug.comparing.pairing import Pairing
from torchdebug.recompute.kept import as_bytes
from torchdebug.watched.hooks import Arguments, LayerCall, watching


@contextmanager
def forcing(candidate: nn.Module, pairing: Pairing, judge: Judge) -> Iterator[None]:
    """In the block, show `judge` each paired layer's input and output, and go on with the reference's."""
    forcer = _Forcer(pairing, judge)
    try:
        with watching(candidate, before=forcer.before, after=forcer.after):
            yield
    finally:
        forcer.overwritten.restore()


class _Forcer:
    def __init__(self, pairing: Pairing, judge: Judge) -> None:
        self.overwritten = _Overwritten()
        self._judge = judge
        self._partners = pairing.partners
        self._calls: Counter[str] = Counter()
        self._layers: dict[tuple[str, int], list[Layer]] = defaultdict(list)
        for layer in pairing.candidate:
            if layer in pairing.partners:
                self._layers[layer.path, layer.call].append(layer)

    def before(self, call: LayerCall) -> Arguments | None:
        layers = self._layers.get((call.path, self._calls[call.path]))
        if not layers:
            return None
        inputs = inputs_of(call)
        replacements: dict[int, Tensor] = {}
        for layer in layers:
            actual = inputs.get(layer.part if is_attention(call.module) else "")
            if actual is None:
                continue
            expected, differs = self._judge.check_input(layer, actual)
            if expected is not None:
                replacements[id(actual)] = _like(actual, expected)
                if differs:
                    # A residual connection holds this same tensor, and would carry the fault past the layer.
                    self.overwritten.write(actual, expected)
            if is_attention(call.module):
                self._judge.check_output(layer, project(layer.weights, replacements.get(id(actual), actual)))
        arguments: Arguments = _replaced((call.args, call.kwargs), replacements)
        return arguments

    def after(self, call: LayerCall, output: Any) -> Any:
        layers = self._layers.get((call.path, self._calls[call.path]), [])
        self._calls[call.path] += 1
        if is_attention(call.module):
            layers = [layer for layer in layers if layer.part == "out_proj"]
        tensors = plain_tensors(output) if layers else []
        if not tensors:
            return None
        first = tensors[0]
        replacements: dict[int, Tensor] = {}
        for layer in layers:
            columns = ... if layer.columns is None else (..., layer.columns)
            expected, differs = self._judge.check_output(layer, first[columns])
            if expected is None:
                continue
            if id(first) not in replacements:
                replacements[id(first)] = first.clone()
            replacements[id(first)][columns] = expected
            if differs:  # The other outputs, such as an LSTM's state, are spoilt too.
                for actual, other in zip(tensors[1:], self._partners[layer].outputs[1:], strict=False):
                    if actual.shape == other.shape:
                        replacements.setdefault(id(actual), _like(actual, other))
        return _replaced(output, replacements)


class _Overwritten:
    """Writes into the candidate's tensors, and can undo that in those that outlive the call."""

    def __init__(self) -> None:
        self._copies: list[tuple[weakref.ref[UntypedStorage], Tensor]] = []

    def write(self, tensor: Tensor, values: Tensor) -> None:
        storage = tensor.untyped_storage()
        if 0 in tensor.stride() or not storage.resizable():  # It is expanded, or its memory is NumPy's.
            return
        self._copies = [(alive, before) for alive, before in self._copies if alive() is not None]
        self._copies.append((weakref.ref(storage), as_bytes(storage).to("cpu", copy=True)))
        with torch.inference_mode():
            tensor.data.copy_(values)

    def restore(self) -> None:
        for alive, before in reversed(self._copies):
            storage = alive()
            if storage is not None:
                as_bytes(storage).copy_(before)


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    """Copy `values` with the device, dtype and strides of `tensor`. A later `view` may need those strides."""
    return torch.empty_like(tensor).copy_(values)


def _replaced(value: Any, replacements: dict[int, Tensor]) -> Any:
    return map_tensors(lambda tensor: replacements.get(id(tensor), tensor), value)

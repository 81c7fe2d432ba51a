"""Collects the statistics of one sampled step."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdebug._introspect.module_paths import ROOT, class_name, module_table, modules_in
from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.distributed import is_sharded
from torchdebug._torch_private.gradients import norms_of
from torchdebug._torch_private.training import Backward
from torchdebug.training.events import Call
from torchdebug.training.observers.layers.weights import samples_of, update_ratio
from torchdebug.training.observers.readback import Readback
from torchdebug.training.state import RunState
from torchdebug.training.state.layers import LayerRecord, LayerSample
from torchdebug.training.state.models import parameters_of
from torchdebug.watched.readable import is_readable
from torchdebug.watched.statistics import (
    Array,
    Measurement,
    OutputMeter,
    in_call_order,
    is_layer,
    parameters_in,
)

_MOST_LAYERS = 4000
# These hand on their input, and make up a third of a transformer's layers.
_LEFT_OUT = (nn.Identity, nn.Flatten, nn.Unflatten, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


@dataclass(eq=False)
class _Layer:
    record: LayerRecord
    weight_ids: list[int] = field(default_factory=list)
    has_returned: bool = False
    is_updated: bool = False


class SampledStep:
    """One step's sample, while it is being taken. It keeps no module and no weight alive."""

    def __init__(self, state: RunState, readback: Readback, meter: OutputMeter) -> None:
        self._state = state
        self._readback = readback
        self._meter = meter
        self._sample = LayerSample(state.steps.count + 1)
        self._layers: dict[nn.Module, _Layer] = module_table()
        self._in_order: list[_Layer] = []
        """As their models define them."""
        self._called: dict[nn.Module, None] = module_table()
        self._returned: list[_Layer] = []
        self._outputs: list[tuple[LayerRecord, Measurement]] = []
        self._inputs: list[tuple[LayerRecord, Tensor]] = []
        self._scaled: list[LayerRecord] = []
        """Those whose gradient norm still includes a GradScaler's factor."""
        self._before_update: list[Array] = []

    def is_new(self, model: nn.Module) -> bool:
        """Return whether the step has not called it yet. Only the first of several batches is measured."""
        return model not in self._called

    def add_model(self, model: nn.Module) -> None:
        self._called[model] = None
        models = self._state.models
        has_whole_weights = not is_sharded(model)  # The figures of one rank's shard would mislead.
        for _, module in modules_in(model):
            if len(self._in_order) == _MOST_LAYERS:
                return
            place = models.path_of(module)
            if (
                place is None
                or module in self._layers
                or isinstance(module, _LEFT_OUT)
                or not is_layer(module)
            ):
                continue
            weights = parameters_in(module)
            trained = [each for each in weights if each.requires_grad and has_whole_weights]
            record = LayerRecord(
                model=place.model,
                path="" if place.path == ROOT else place.path,
                name=models.name_of(place),
                type=class_name(module),
                has_weights=bool(weights),
                has_matrix=any(nn.parameter.is_lazy(each) or each.dim() > 1 for each in trained),
            )
            layer = _Layer(record, list(map(id, trained)))
            self._layers[module] = layer
            self._in_order.append(layer)

    def measure_output(self, call: Call, result: object) -> None:
        layer = self._layers.get(call.module)
        if layer is None or layer.has_returned:
            return
        layer.has_returned = True
        self._returned.append(layer)
        measurement = self._meter.measure(call.module, result)
        if measurement is None:
            return
        self._outputs.append((layer.record, measurement))
        if measurement.tensors[0].dtype is torch.float16:
            given = next(tensors_in(call.args, 1), None)
            if given is not None and is_readable(given):
                self._inputs.append((layer.record, torch.stack([given.amax(), given.amin()])))

    def send_outputs(self, backward: Backward) -> None:
        """Start the outputs' statistics on their way to the host, and free their memory on the device."""
        outputs = self._outputs
        inputs = self._inputs
        self._outputs = []
        self._inputs = []
        if not outputs:
            return
        self._meter.find_relus(backward.roots)
        losses = [each for each in backward.losses if is_readable(each) and each.numel() == 1]
        tensors = [tensor for _, measurement in outputs for tensor in measurement.tensors]
        tensors += [ends for _, ends in inputs]

        def fill_in(arrays: list[Array]) -> None:
            pending = iter(arrays)
            for record, measurement in outputs:
                record.output = measurement.read(list(islice(pending, len(measurement.tensors))))
            for record, _ in inputs:
                record.largest_input = float(abs(next(pending)).max())
            values = [float(loss[0]) for loss in pending]
            self._sample.loss = sum(values) if values else None
            self._sample.layers = self._records()
            self._state.layers.latest_forward = self._sample

        self._request([*tensors, *losses], fill_in)

    def measure_gradients(self, *, are_scaled: bool) -> None:
        """Layers that have been updated keep their figure: a GAN's second backward adds to the critic's."""
        gradients: list[tuple[LayerRecord, Tensor]] = []
        for module, layer in self._layers.items():
            if layer.weight_ids and not layer.is_updated:
                for weight in parameters_in(module):
                    gradient = weight.grad
                    if gradient is not None and weight.requires_grad and is_readable(gradient):
                        gradients.append((layer.record, gradient))
        by_id = norms_of([gradient for _, gradient in gradients])
        if not by_id:
            return
        owners = [record for record, _ in gradients]

        def fill_in(norms: list[Array]) -> None:
            for record in owners:
                record.grad_norm = 0.0
            for record, norm in zip(owners, norms, strict=True):
                record.grad_norm = math.hypot(record.grad_norm or 0.0, norm[0])

        self._scaled = list({id(record): record for record in owners}.values()) if are_scaled else []
        self._request([by_id[id(gradient)] for _, gradient in gradients], fill_in)

    def unscale_gradients(self, scale: Tensor | None) -> None:
        """Divide the norms by a GradScaler's factor. Drop those that overflowed, as healthy ones do."""
        records = self._scaled
        self._scaled = []

        def divide(arrays: list[Array]) -> None:
            factor = float(arrays[0][0]) if arrays else 0.0
            for record in records:
                norm = record.grad_norm
                is_known = factor > 0 and norm is not None and math.isfinite(norm)
                record.grad_norm = norm / factor if norm is not None and is_known else None

        if records:
            self._request([] if scale is None else [scale], divide)

    def before_update(self, optimizer: Optimizer) -> None:
        weights = [weight for _, own in self._updated_by(optimizer) for weight in own]
        self._before_update = []
        self._request(samples_of(weights), self._before_update.extend)

    def after_update(self, optimizer: Optimizer) -> None:
        updated = list(self._updated_by(optimizer))
        sizes = [(layer.record, [weight.numel() for weight in own]) for layer, own in updated]
        for layer, _ in updated:
            layer.is_updated = True
        weights = [weight for _, own in updated for weight in own]
        self._request(samples_of(weights), partial(_set_update_ratios, sizes, self._before_update))

    def finish(self) -> None:
        """Add the sample to the run's history, once all its figures have arrived."""
        self.unscale_gradients(None)

        def add(_: object) -> None:
            self._sample.layers = self._records()
            self._state.layers.add(self._sample)

        self._request([], add)

    def _updated_by(self, optimizer: Optimizer) -> Iterator[tuple[_Layer, list[Tensor]]]:
        weights = {id(weight): weight for weight in parameters_of(optimizer)}
        for layer in self._in_order:
            own = [weights[key] for key in layer.weight_ids if key in weights and is_readable(weights[key])]
            if own:
                yield layer, own

    def _records(self) -> list[LayerRecord]:
        ordered = in_call_order(self._in_order, self._returned)
        return [layer.record for layer in ordered if layer.has_returned or layer.weight_ids]

    def _request(self, tensors: Sequence[Tensor], then: Callable[[list[Array]], None]) -> None:
        self._readback.request_arrays(tensors, then, self._state.steps.backwards)


def _set_update_ratios(
    sizes: list[tuple[LayerRecord, list[int]]], before: list[Array], after: list[Array]
) -> None:
    if list(map(len, before)) != list(map(len, after)):  # Memory ran out, or the optimizer swaps its weights.
        return
    start = 0
    for record, own in sizes:
        end = start + len(own)
        record.update_ratio = update_ratio(own, before[start:end], after[start:end])
        start = end

"""`torchdebug.layers`: each layer's shape, size and statistics in one call of a model."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from torchdebug._introspect.module_paths import class_name, modules_in
from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.dispatch import unobserved
from torchdebug._util.describe import describe_tensor
from torchdebug._util.tensor_info import TensorInfo
from torchdebug.reports.layers import LayerRow, LayersReport
from torchdebug.training.watch.hooks import outside_any_run
from torchdebug.watched.hooks import LayerCall, watching, without_graph
from torchdebug.watched.statistics import (
    Measurement,
    OutputMeter,
    in_call_order,
    is_layer,
    parameters_in,
    values_of,
)
from torchdebug.watched.unchanged import unchanged

_DEEPEST = 4


def layers(model: nn.Module, /, *args: Any, **kwargs: Any) -> LayersReport:
    """Call `model(*args, **kwargs)` once, and return a table of its layers.

    A row has the output's shape, size, spread and largest value, the share of dead ReLU units, and the
    layer's parameters. The call stores nothing for backward. Afterwards the model, the arguments and the
    random generators are as they were. An error of the model's own is raised as it is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"torchdebug.layers takes an nn.Module and then its arguments, as in layers(model, x); "
            f"it got a {type(model).__name__}"
        )
    outputs = _Outputs()
    with outside_any_run():
        with unchanged(model, inputs=(args, kwargs)), without_graph(), watching(model, after=outputs.note):
            result = model(*args, **kwargs)
        outputs.meter.find_relus(tensors_in(result, _DEEPEST))
        return LayersReport(class_name(model), tuple(_rows(model, outputs)))


class _Outputs:
    """What each layer returned from its first call, by its path, in the order of the returns."""

    def __init__(self) -> None:
        self.meter = OutputMeter()
        self.calls: Counter[str] = Counter()
        self.tensors: dict[str, TensorInfo] = {}
        self.measurements: dict[str, Measurement | None] = {}

    def note(self, call: LayerCall, output: object) -> None:
        if not is_layer(call.module):
            return
        self.calls[call.path] += 1
        tensor = next(tensors_in(output, _DEEPEST), None)
        if self.calls[call.path] == 1 and tensor is not None:
            self.tensors[call.path] = describe_tensor(tensor)
            with unobserved():
                self.measurements[call.path] = self.meter.measure(call.module, tensor)

    def added_to(self, row: LayerRow) -> LayerRow:
        tensor = self.tensors.get(row.module)
        if tensor is None:
            return row
        row = replace(row, shape=tensor.shape, dtype=tensor.dtype, output_bytes=tensor.nbytes)
        measurement = self.measurements[row.module]
        if measurement is None:
            return row
        found = measurement.read([values_of(each) for each in measurement.tensors])
        return replace(row, std=found.std, largest=found.largest, batch_std=found.batch_std, dead=found.dead)


def _rows(model: nn.Module, outputs: _Outputs) -> list[LayerRow]:
    modules = {path: module for path, module in modules_in(model) if is_layer(module)}
    owners: dict[int, str] = {}
    rows = []
    for path in in_call_order(list(modules), list(outputs.calls)):
        weights = {id(weight): weight for weight in parameters_in(modules[path])}
        own = [weight for key, weight in weights.items() if key not in owners]
        row = LayerRow(
            module=path,
            type=class_name(modules[path]),
            calls=outputs.calls[path],
            parameters=sum(map(_count, own)),
            trainable=sum(_count(weight) for weight in own if weight.requires_grad),
            parameter_bytes=sum(describe_tensor(weight).nbytes for weight in own),
            tied_to=next((owners[key] for key in weights if key in owners), None),
        )
        owners.update(dict.fromkeys(map(id, own), path))
        if row.calls or weights:
            rows.append(outputs.added_to(row))
    return rows


def _count(weight: Tensor) -> int:
    """A 4-bit weight of bitsandbytes packs two values into each element, and keeps its true shape aside."""
    quantization = vars(weight).get("quant_state")
    return math.prod(getattr(quantization, "shape", weight.shape))

"""Statistics of a layer's output, computed on its device with no copy of it and no wait.

Call these under `unobserved()`, so that they leave no trace in a graph or a checkpoint scope.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from torchdebug._introspect.module_paths import module_table
from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.graph import number_of, roots_of, walk
from torchdebug._torch_private.module_calls import children_of, tensors_of
from torchdebug._util.describe import sample_of
from torchdebug.watched.readable import is_readable

Array = np.ndarray[Any, Any]
Key = TypeVar("Key", bound=Hashable)

_DEEPEST = 3
_MOST_VALUES = 8192
_MOST_UNITS = 256
_CHANNEL_COUNTS = ("out_channels", "num_features", "num_channels")


@dataclass(frozen=True)
class OutputStatistics:
    std: float
    largest: float
    """In magnitude. It is NaN if any value is."""
    batch_std: float | None
    """The spread along dimension 0, which is how much the output depends on the sample."""
    dead: float | None
    """The share of units that a ReLU silences for the whole batch. None if no ReLU applies."""
    shape: tuple[int, ...]
    units: int


class Measurement:
    """The statistics of one output while they are still `tensors` on the device."""

    def __init__(self, output: Tensor, unit_dimension: int | None) -> None:
        self.is_rectified = False
        """Whether the layer is a ReLU, or hands its output straight to one."""
        self._shape = tuple(output.shape)
        self._has_batch = output.dim() > 1 and len(output) > 1
        self._units = 0
        sample = sample_of(output, _MOST_VALUES)
        scalars = [output.amax(), output.amin(), sample.std(correction=0)]
        if self._has_batch:
            scalars.append(sample.std(0, correction=0).mean())
        self.tensors = [torch.stack(scalars)]
        if unit_dimension is not None and output.dim() > 1:
            self._units = output.size(unit_dimension)
            self.tensors.append(_highest_of_units(output, unit_dimension))

    def read(self, arrays: Sequence[Array]) -> OutputStatistics:
        """Return the statistics, given the values of `tensors`."""
        highest, lowest, std, *rest = arrays[0].tolist()
        largest = max(abs(highest), abs(lowest))
        has_dead_share = self.is_rectified and self._units and not math.isnan(largest)
        dead = float(np.mean(arrays[1] <= 0)) if has_dead_share else None
        batch_std = rest[0] if self._has_batch else None
        return OutputStatistics(std, largest, batch_std, dead, self._shape, self._units)


class OutputMeter:
    """Measures the layers of a model, in the order in which they return."""

    def __init__(self) -> None:
        self._has_channels = False
        """Whether the last layer with weights had its units in dimension 1, as a convolution does."""
        self._feeds_relu: dict[nn.Module, bool] = module_table()
        self._unknown: dict[nn.Module, tuple[int | None, Measurement]] = module_table()
        """The layers that may feed a ReLU, each with the number of its output's autograd node."""

    def measure(self, module: nn.Module, output: object) -> Measurement | None:
        """Measure the first tensor in `output`. Return None if it has no floating-point values to read."""
        tensor = next(tensors_in(output, _DEEPEST), None)
        if tensor is None or not is_readable(tensor):
            return None
        has_weights = bool(parameters_in(module))
        if has_weights:
            self._has_channels = any(name in vars(module) for name in _CHANNEL_COUNTS)
        is_rectified = isinstance(module, nn.ReLU | nn.ReLU6) or self._feeds_relu.get(module, False)
        is_unknown = has_weights and tensor.grad_fn is not None and module not in self._feeds_relu
        unit_dimension = 1 if self._has_channels else -1
        measurement = Measurement(tensor, unit_dimension if is_rectified or is_unknown else None)
        measurement.is_rectified = is_rectified
        if is_unknown and tensor.grad_fn is not None:
            self._unknown[module] = number_of(tensor.grad_fn), measurement
        return measurement

    def find_relus(self, results: Iterable[Any]) -> None:
        """Learn from the graph behind `results` which layers feed a ReLU. `F.relu` is no module to watch."""
        if not self._unknown:
            return
        relus = [node for node in walk(roots_of(results)) if type(node).__name__.startswith("ReluBackward")]
        sources = [node.next_functions[0][0] for node in relus]
        numbers = {number_of(source) for source in sources if source is not None} - {None}
        for module, (number, measurement) in self._unknown.items():
            measurement.is_rectified = number in numbers
            self._feeds_relu[module] = measurement.is_rectified
        self.forget()

    def forget(self) -> None:
        """Let go of the measurements that were waiting for `find_relus`."""
        self._unknown = module_table()


def is_layer(module: nn.Module) -> bool:
    """Return whether it has parameters of its own, or no children. Other modules only call layers."""
    return not children_of(module) or bool(parameters_in(module))


def in_call_order(defined: Sequence[Key], called: Sequence[Key]) -> list[Key]:
    """Sort layers as they were `called`. One that was not follows the one that is defined before it."""
    positions = {key: position for position, key in enumerate(called)}
    places = {}
    position = -1
    for key in defined:
        position = positions.get(key, position)
        places[key] = position
    return sorted(defined, key=places.__getitem__)


def parameters_in(module: nn.Module) -> list[Tensor]:
    """Return the module's own parameters, without those of its children."""
    return [each for each in tensors_of(module).values() if isinstance(each, nn.Parameter)]


def values_of(tensor: Tensor) -> Array:
    """Copy a small tensor to NumPy, as float64. This waits for its device."""
    on_host = tensor.cpu()
    if on_host.dtype is torch.bfloat16:
        on_host = on_host.float()
    with np.errstate(invalid="ignore"):  # NumPy warns of a signalling NaN.
        return on_host.numpy().astype(np.float64)


def _highest_of_units(output: Tensor, dimension: int) -> Tensor:
    """Return the highest value of evenly spaced units. Each is read whole, or it might seem dead."""
    stride = math.ceil(output.size(dimension) / _MOST_UNITS)
    units = output.movedim(dimension, 0)[::stride]
    return units.amax(tuple(range(1, output.dim())))

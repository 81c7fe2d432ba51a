"""The helpers that a debug shell offers under the name `debug`. They read large tensors in small pieces."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchdebug._introspect.peek import is_a
from torchdebug._introspect.tensors import tensors_by_path
from torchdebug._introspect.values import brief
from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.storages import gradient_of
from torchdebug._util.describe import chunks, describe_tensor, is_tensor, sample_of, stored_values
from torchdebug._util.text import counted, listed
from torchdebug.memory.report import memory_report
from torchdebug.reports.parts import Part, PlainReport, Report, Table, Text
from torchdebug.reports.tensor_plot import TensorPlot
from torchdebug.shell.namespace import Namespace

_MOST_ITEMS = 100_000
_MOST_ROWS = 200
_USAGE = {
    "variables()": "the table of variables",
    "describe(x)": "a tensor's type, range, mean and spread",
    "plot(x)": "its histogram and heat map",
    "grad_norms(model)": "gradient norms by module",
    "nonfinite()": "find NaN and infinity, in the arguments or in every variable",
    "memory()": "what is allocated and who holds it",
}

_MOST_SAMPLED = 2**18
_LONGEST_SIDE = 256
_LARGEST_DRAWN = 1e300


def usage(name: str) -> Table:
    return Table(("", ""), [(f"{name}.{call}", purpose) for call, purpose in _USAGE.items()])


class Helpers(Report):
    """The `debug` object. Each method returns a report, and the object itself displays as their list."""

    def __init__(self, variables: Callable[[], dict[str, object]], name: str = "debug") -> None:
        self._variables = variables
        self._name = name

    def parts(self) -> list[Part]:
        return [usage(self._name)]

    def variables(self) -> Report:
        """The typed table of the variables as they are now."""
        return PlainReport(Namespace(self._variables()).parts())

    def describe(self, value: object) -> Report:
        """A tensor's row of the table, with its mean and standard deviation. Any other value gets its row."""
        parts = list(Namespace({self._name_of(value): value}).parts())
        moments = _moments(value) if is_tensor(value) and _can_read(value) else None
        if moments is not None:
            parts.append(Text("Of the finite values: mean {:.4g}, std {:.4g}.".format(*moments)))
        return PlainReport(parts)

    def plot(self, tensor: torch.Tensor) -> Report:
        """A histogram, and a heat map of the last two dimensions. A terminal gets the histogram as text."""
        if not is_tensor(tensor):
            raise TypeError(f"plot takes a tensor, not {brief(tensor)}")
        return plot_tensor(tensor, self._name_of(tensor))

    def grad_norms(self, model: torch.nn.Module | None = None) -> Report:
        """The 2-norm of the gradients of each module's own parameters. By default, of every model here."""
        if model is not None and not isinstance(model, torch.nn.Module):
            raise TypeError(f"grad_norms takes a module, not {brief(model)}")
        models = Namespace(self._variables()).modules if model is None else {self._name_of(model): model}
        squares: dict[str, list[float]] = defaultdict(list)  # Each gradient's squared norm, by module.
        parameters: dict[int, tuple[str, torch.Tensor]] = {}
        for name, each in models.items():
            for path, parameter in each.named_parameters(name):
                parameters.setdefault(id(parameter), (path, parameter))
        unread = []
        for path, tensor in parameters.values():
            grad = gradient_of(tensor)
            if grad is not None and not _can_read(grad):
                unread.append(f"{path}.grad")
                continue
            known = squares[path.rpartition(".")[0]]  # A module with no gradients gets a row too.
            if grad is not None:
                known.append(sum(float(chunk.square().sum()) for chunk in _on_host(grad)))
        if not any(squares.values()):
            no_gradient = Text("No parameter has a gradient: pass a model, after backward.")
            return PlainReport(_left_out(unread) or [no_gradient])
        squares["(all)"] = [square for own in squares.values() for square in own]
        rows = [(path, _norm(own)) for path, own in squares.items()]
        return PlainReport([Table(("module", "gradient norm"), rows, ("gradient norm",)), *_left_out(unread)])

    def nonfinite(self, *values: object) -> Report:
        """Search tensors, gradients, modules, optimizers and containers. By default, every variable."""
        named = [(self._name_of(value), value) for value in values] or list(self._variables().items())
        tensors = {id(tensor): (path, tensor) for each in named for path, tensor in _tensors_in(*each)}
        rows = []
        unread = []
        for path, tensor in tensors.values():
            if not _can_read(tensor):
                unread.append(path)
                continue
            nans = 0
            infinities = 0
            for chunk in _on_host(tensor):
                nans += int(chunk.isnan().sum())
                infinities += int(chunk.isinf().sum())
            if nans or infinities:
                rows.append((path, str(describe_tensor(tensor)), f"{nans:,}", f"{infinities:,}"))
        searched = counted(len(tensors) - len(unread), "tensor")
        if not rows:
            return PlainReport([Text(f"No NaN or infinity in {searched}."), *_left_out(unread)])
        table = Table(("name", "tensor", "NaN", "inf"), rows[:_MOST_ROWS], ("NaN", "inf"))
        summary = Text(f"NaN or infinity in {len(rows):,} of {searched}.", "warning")
        return PlainReport([table, summary, *_left_out(unread)])

    def memory(self) -> Report:
        """The same as `torchdebug.memory_report()`."""
        return memory_report()

    def _name_of(self, value: object) -> str:
        return next((name for name, each in self._variables().items() if each is value), "value")


def _tensors_in(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the path and the tensor for each one in the variable `name`, gradients included."""
    found: list[tuple[str, torch.Tensor]]
    if is_a(value, torch.nn.Module):
        found = [(f".{path}", each) for path, each in (*value.named_parameters(), *value.named_buffers())]
    elif is_a(value, torch.optim.Optimizer):
        found = tensors_by_path(list(vars(value)["state"].values()), _MOST_ITEMS)[0]
        name += ".state"
    else:
        found = tensors_by_path(value, _MOST_ITEMS)[0]
    for path, tensor in found:
        yield name + path, tensor
        if (grad := gradient_of(tensor)) is not None:
            yield f"{name}{path}.grad", grad


def _can_read(tensor: torch.Tensor) -> bool:
    """Return whether the values can be read: not of a meta, nested or sharded tensor, or a broken device."""
    info = describe_tensor(tensor, values=True)
    is_empty = not info.nbytes and info.layout != "nested"  # A ragged size may not be a number.
    return info.values is not None or is_empty


def _left_out(names: list[str]) -> list[Part]:
    return [Text(f"Left out, as their values cannot be read: {listed(names)}.", "warning")] if names else []


def _on_host(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Every stored value as float64, a little at a time."""
    if not describe_tensor(tensor).nbytes:
        return
    with unobserved():
        for view in chunks(stored_values(tensor)):
            chunk = view.cpu()
            yield (chunk.abs() if chunk.is_complex() else chunk).double()


def _moments(tensor: torch.Tensor) -> tuple[float, float] | None:
    """Return the mean and standard deviation of the finite values, if there are at least two."""
    count = 0
    total = 0.0
    for chunk in _on_host(tensor):
        finite = chunk[chunk.isfinite()]
        count += finite.numel()
        total += float(finite.sum())
    if count < 2:
        return None
    mean = total / count
    spread = sum(float((chunk[chunk.isfinite()] - mean).square().sum()) for chunk in _on_host(tensor))
    return mean, math.sqrt(spread / (count - 1))


def _norm(squares: list[float]) -> Text:
    norm = math.sqrt(sum(squares))
    if not squares:
        return Text("no gradient", "muted")
    return Text(f"{norm:.4g}", "plain" if math.isfinite(norm) else "warning")


def plot_tensor(tensor: torch.Tensor, name: str = "") -> Report:
    """Return a tensor's histogram and heat map, or a sentence if its values cannot be read."""
    info = describe_tensor(tensor, values=True)
    title = f"{name}: {info}" if name else str(info)
    if info.values is None:
        return PlainReport([Text(f"{title} has no values that can be read.")])
    with unobserved():
        if tensor.layout is not torch.strided:
            tensor = stored_values(tensor).flatten()
        sample = _to_numpy(sample_of(tensor, _MOST_SAMPLED))
        grid, shape, grid_title = _heat_map(tensor)
    return TensorPlot(f"{title}, {info.values}", sample[np.isfinite(sample)], grid, shape, grid_title)


def _heat_map(tensor: torch.Tensor) -> tuple[NDArray[np.float64] | None, tuple[int, int], str]:
    """Sample the last two dimensions that are longer than 1. Return that grid, its full shape and a title."""
    kept = [dimension for dimension, size in enumerate(tensor.shape) if size > 1][-2:]
    if len(kept) < 2:
        return None, (0, 0), ""
    index = [":" if dimension in kept else "0" for dimension in range(tensor.dim())]
    plane = tensor[tuple(slice(None) if each == ":" else 0 for each in index)]
    rows, columns = plane.shape
    grid = plane[:: math.ceil(rows / _LONGEST_SIDE), :: math.ceil(columns / _LONGEST_SIDE)]
    title = f"Heat map of [{', '.join(index)}]" if tensor.dim() > 2 else "Heat map"
    return _to_numpy(grid), (rows, columns), title


def _to_numpy(tensor: torch.Tensor) -> NDArray[np.float64]:
    tensor = tensor.detach().cpu()
    values = (tensor.abs() if tensor.is_complex() else tensor).double().numpy(force=True)
    # Always a copy, so the plot pins no tensor. The ends of float64's range would overflow an axis.
    return np.where(np.isfinite(values), values.clip(-_LARGEST_DRAWN, _LARGEST_DRAWN), values)

"""The helpers that a debug shell offers under the name `debug`."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchdebug._introspect.peek import is_a
from torchdebug._introspect.tensors import tensors_by_path
from torchdebug._introspect.values import brief
from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.storages import gradient_of
from torchdebug._util.describe import chunks, describe_tensor, is_tensor, stored_values
from torchdebug._util.text import counted, listed
from torchdebug.memory.report import memory_report
from torchdebug.reports.parts import Part, Report, Table, Text
from torchdebug.reports.variables import PlainReport
from torchdebug.shell.namespace import Namespace
from torchdebug.shell.plots import plot_tensor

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


def usage(name: str) -> Table:
    return Table(("", ""), [(f"{name}.{call}", purpose) for call, purpose in _USAGE.items()])


class Helpers(Report):
    """Each method returns a report, which shows itself as the last expression of a cell or a line."""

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
        if is_tensor(value) and _can_read(value) and (moments := _moments(value)):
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
        squares: dict[str, list[float]] = defaultdict(list)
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
            known = squares[path.rpartition(".")[0]]
            if grad is not None:
                known.append(sum(float(chunk.square().sum()) for chunk in _on_host(grad)))
        if not any(squares.values()):
            return PlainReport(
                _left_out(unread) or [Text("No parameter has a gradient: pass a model, after backward.")]
            )
        squares["(all)"] = [square for own in squares.values() for square in own]
        rows = [(path, _norm(own)) for path, own in squares.items()]
        return PlainReport([Table(("module", "gradient norm"), rows, ("gradient norm",)), *_left_out(unread)])

    def nonfinite(self, *values: object) -> Report:
        """Search tensors, gradients, modules, optimizers and containers. By default, every variable."""
        named = [(self._name_of(value), value) for value in values] or list(self._variables().items())
        tensors = {id(tensor): (path, tensor) for each in named for path, tensor in reachable_tensors(*each)}
        rows = []
        unread = []
        for path, tensor in tensors.values():
            if not _can_read(tensor):
                unread.append(path)
                continue
            nans = 0
            infinities = 0
            for chunk in _on_host(tensor):
                nans = nans + int(chunk.isnan().sum())
                infinities = infinities + int(chunk.isinf().sum())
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


def reachable_tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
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
    """False for a meta, nested or sharded tensor, and on a broken device."""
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
    count = 0
    total = 0.0
    for chunk in _on_host(tensor):
        count = count + int(chunk.isfinite().sum())
        total = total + float(chunk[chunk.isfinite()].sum())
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

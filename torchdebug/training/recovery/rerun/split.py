"""`--split`: running a unit through backward on each part of its batch, and the rest of it once."""

import copy
import math
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchdebug._introspect.frames import is_users
from torchdebug._introspect.tensors import rows_in, tensors_in
from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.graph import counted_targets, roots_of, walk
from torchdebug._torch_private.sharing import DATA
from torchdebug._torch_private.training import Backward
from torchdebug._util.interpreter import locals_of

_DEEPEST = 8


class Split:
    """One attempt of a unit on a batch in parts. The gradients add up to those of the batch's mean loss.

    A part is weighted by its rows or, where the loss is torch's cross-entropy, by the targets that count.
    Their total is known only after the last part, so the gradients are scaled to it then.
    """

    def __init__(self, namespace: MutableMapping[str, Any], batch: Sequence[str], parts: int) -> None:
        self._namespace = namespace
        self._batch = {name: namespace[name] for name in batch if name in namespace}
        self._rows = rows_in(self._batch)
        parts = max(1, min(parts, self._rows))
        self._bounds = [self._rows * part // parts for part in range(parts + 1)]
        self._results: list[dict[str, Any]] = []
        self._gradients: list[tuple[Tensor, Tensor]] = []
        self._weights: list[float] = []
        self._earlier: dict[int, Tensor] = {}
        """Host copies of the gradients that held earlier batches, by the id of their leaf."""

    @property
    def is_done(self) -> bool:
        return len(self._results) == len(self._bounds) - 1

    def bind_part(self) -> None:
        """Give the loop's variables the next part of the batch."""
        part = len(self._results)
        start, stop = self._bounds[part : part + 2]
        for name, value in self._batch.items():
            self._namespace[name] = _cut(value, start, stop, self._rows, 0)

    def weigh(self, backward: Backward) -> None:
        """Scale the backward that is about to run by this part's share of the batch."""
        counted = counted_targets(backward.roots)
        if counted is not None and not self._weights:
            leaves = (node.variable for node in walk(roots_of(backward.roots)) if hasattr(node, "variable"))
            with unobserved():
                self._earlier = {
                    id(leaf): leaf.grad.to("cpu", copy=True) for leaf in leaves if leaf.grad is not None
                }
        rows = max(1, self._size(len(self._weights)))
        self._weights.append(rows if counted is None else counted)
        share = self._weights[-1] / self._expected_total()
        backward.gradients = tuple(gradient * share for gradient in backward.gradients)
        self.return_gradients()

    def return_gradients(self) -> None:
        """Put back the gradients that `end_part` hid from the next part's `zero_grad`."""
        for leaf, gradient in self._gradients:
            leaf.grad = gradient
        self._gradients = []

    def end_part(self, leaves: Sequence[Tensor], needed_later: frozenset[str]) -> None:
        """Keep this part's results or, after the last part, join them all. Call it just after backward."""
        variables = _users_variables()
        names = needed_later if variables is self._namespace else ()
        results = {name: _map_tensors(Tensor.detach, variables[name]) for name in names if name in variables}
        losses = {name: value for name, value in variables.items() if _is_loss(value)}
        self._results.append(results | {name: loss.detach().clone() for name, loss in losses.items()})
        if not self.is_done:
            self._gradients = [(leaf, leaf.grad) for leaf in leaves if leaf.grad is not None]
            for leaf, _ in self._gradients:
                leaf.grad = None
            if variables is self._namespace:
                for name in losses:
                    self._namespace[name] = losses[name].detach()
            return
        self._scale_to_total(leaves)
        # Joining a batch that the step has moved to the device could take the very memory that is short.
        self._namespace.update({name: whole for name, whole in self._batch.items() if name not in results})
        for name in {*results, *losses}:
            if all(name in part for part in self._results):
                whole = self._join([part[name] for part in self._results])
                if name in losses:  # In place, which reaches a function's locals too.
                    DATA.__get__(losses[name]).copy_(whole)
                else:
                    self._namespace[name] = whole

    def _expected_total(self) -> float:
        """Extrapolate from the first part, so that half-precision gradients stay in their usual range."""
        return self._weights[0] * self._rows / max(1, self._size(0)) or 1

    def _scale_to_total(self, leaves: Sequence[Tensor]) -> None:
        factor = self._expected_total() / (sum(self._weights) or 1)
        if math.isclose(factor, 1):
            return
        with torch.no_grad():
            for leaf in leaves:
                if leaf.grad is not None:
                    leaf.grad.mul_(factor)
                    earlier = self._earlier.get(id(leaf))
                    if earlier is not None:  # Earlier batches must keep their scale.
                        leaf.grad.add_(earlier.to(leaf.grad.device), alpha=1 - factor)

    def _size(self, part: int) -> int:
        return self._bounds[part + 1] - self._bounds[part]

    def _join(self, parts: list[Any]) -> Any:
        """Return the whole batch's value: rows are joined, scalars averaged, and else the last part wins."""
        last = parts[-1]
        sizes = [self._size(part) for part in range(len(parts))]
        if any(type(part) is not type(last) for part in parts):
            return last
        if isinstance(last, Tensor):
            if all(part.shape == (size, *last.shape[1:]) for part, size in zip(parts, sizes, strict=True)):
                return torch.cat(parts)
            if not last.is_floating_point() or any(part.dim() for part in parts):
                return last
            # The loss of a part in which no target counts is NaN.
            weighted = [part * weight for part, weight in zip(parts, self._weights, strict=True) if weight]
            return sum(weighted) / sum(self._weights) if weighted else last
        if isinstance(last, Mapping) and all(part.keys() == last.keys() for part in parts):
            return _rebuilt(last, {key: self._join([part[key] for part in parts]) for key in last})
        if _is_rows(last) and list(map(len, parts)) == sizes:
            return type(last)(row for part in parts for row in part)
        if isinstance(last, tuple | list) and all(len(part) == len(last) for part in parts):
            return _rebuilt(last, [self._join(list(items)) for items in zip(*parts, strict=True)])
        return last


def _users_variables() -> Mapping[str, Any]:
    """Return the variables of the user's innermost frame, which is the one that called backward."""
    frame = sys._getframe()
    while frame.f_back is not None and not is_users(frame):
        frame = frame.f_back
    return locals_of(frame)


def _is_loss(value: object) -> bool:
    return type(value) is Tensor and value.grad_fn is not None and not value.dim()


def _is_rows(value: object) -> bool:
    """Return whether it is a column of file names or labels, as a DataLoader collates them."""
    return type(value) in (tuple, list) and all(isinstance(item, str | int | float) for item in value)  # type: ignore[attr-defined]


def _cut(value: Any, start: int, stop: int, rows: int, depth: int) -> Any:
    if (isinstance(value, Tensor) and value.dim()) or _is_rows(value):
        return value[start:stop] if len(value) == rows else value
    if depth >= _DEEPEST:
        return value
    return _map_items(lambda item: _cut(item, start, stop, rows, depth + 1), value)


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any, depth: int = 0) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if depth >= _DEEPEST or not list(tensors_in(value, _DEEPEST - depth)):
        return value
    return _map_items(lambda item: _map_tensors(function, item, depth + 1), value)


def _map_items(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return _rebuilt(value, {key: function(item) for key, item in value.items()})
    return _rebuilt(value, list(map(function, value))) if isinstance(value, tuple | list) else value


def _rebuilt(original: Any, items: Any) -> Any:
    """Return `items` in the class of `original`, so that a tokenizer's output keeps its `.to()`."""
    if isinstance(original, MutableMapping):
        rebuilt = copy.copy(original)
        for key, item in items.items():
            rebuilt[key] = item
        return rebuilt
    if isinstance(original, Mapping):
        return items
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)

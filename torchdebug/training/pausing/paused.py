"""What `torchdebug.paused()` returns: the step that a run has paused in."""

import difflib
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchdebug._introspect.module_paths import join_path, modules_in
from torchdebug._introspect.tensors import map_tensors, tensors_by_path
from torchdebug._util.describe import describe_tensor
from torchdebug._util.text import listed, printable
from torchdebug.reports.parts import Part, Report, Table, Text
from torchdebug.training.pausing.rate import RateChanges, rate_of
from torchdebug.watched.hooks import LayerCall, watching, without_graph
from torchdebug.watched.kept_call import KeptCall

_MOST_ITEMS = 1000
_MOST_ROWS = 12
_OVER = "The run is no longer paused in step {}. Call torchdebug.paused() again for the latest pause."


@dataclass
class Live:
    """What a pause holds of the run. It is dropped when the run goes on, so that nothing is kept alive."""

    models: dict[str, nn.Module]
    optimizer: Optimizer | None
    calls: list[KeptCall]
    rates: RateChanges
    stop: Callable[[], None]
    clear_breakpoints: Callable[[], None]
    modes: list[tuple[nn.Module, bool]] = field(init=False)
    """Whether each module was in train mode when the run paused."""

    def __post_init__(self) -> None:
        modules = [module for model in self.models.values() for _, module in modules_in(model)]
        self.modes = [(module, module.training) for module in modules]


class Paused(Report):
    """A run that is paused after backward and before its update.

    `paused["transformer.h.3.mlp"]` gives that layer's `.input` and `.output` in this step.
    """

    current: "Paused | None" = None

    def __init__(self, live: Live, step: int, loss: float | None, grad_norm: float | None, why: str) -> None:
        self.step = step
        self.loss = loss
        self.grad_norm = grad_norm
        self.why = why
        """Sentences on the breakpoint that was hit or on an update that is skipped, or else ""."""
        # Weak, or `%memory` would name `Out[5]` as a holder of the whole run once this has been displayed.
        self._live: weakref.ref[Live] | None = weakref.ref(live)

    @property
    def model(self) -> nn.Module | None:
        """The model that the optimizer updates, or else the largest that is being trained."""
        live = self._still_live()
        groups = [] if live.optimizer is None else live.optimizer.param_groups
        updated = {id(weight) for group in groups for weight in group["params"]}

        def rank(model: nn.Module) -> tuple[bool, int]:
            weights = list(model.parameters())
            return any(id(weight) in updated for weight in weights), sum(each.numel() for each in weights)

        return max(live.models.values(), key=rank, default=None)

    @property
    def optimizer(self) -> Optimizer | None:
        return self._still_live().optimizer

    @property
    def batch(self) -> Any:
        """What the step's first model was given: its one argument, or else a tuple or a dict of them."""
        calls = self._still_live().calls
        return _as_one(calls[0].args, calls[0].kwargs) if calls else None

    @property
    def lr(self) -> float | None:
        """The first group's learning rate. Setting it scales all groups, and the rest of the schedule."""
        return None if self.optimizer is None else rate_of(self.optimizer)

    @lr.setter
    def lr(self, rate: float) -> None:
        if isinstance(rate, Tensor) and rate.numel() == 1:
            rate = float(rate)
        if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) < math.inf:
            raise ValueError(f"lr takes a number from 0 up, not {rate!r}")
        if self.optimizer is None:
            raise ValueError("this run has no optimizer, so there is no learning rate to set")
        self._still_live().rates.set(self.optimizer, float(rate))

    def stop(self) -> None:
        """End the run as an interrupt would: its `finally` blocks run, and its memory comes back."""
        self._still_live().stop()

    def clear_breakpoints(self) -> None:
        """Let the rest of the run go by without pausing for `--break`."""
        self._still_live().clear_breakpoints()

    def __getitem__(self, layer: str | int | nn.Module) -> "LayerValues":
        """Call the model again on this step's batch, as far as `layer`, and return what that layer saw.

        `layer` is a path such as `encoder.layers.2`, or the module. Of several calls, it is the first kept.
        """
        module = layer if isinstance(layer, nn.Module) else self._module_at(str(layer))
        name = type(module).__name__ if isinstance(layer, nn.Module) else str(layer)
        calls = [each for each in self._still_live().calls if _contains(each.module, module)]
        if not calls:
            raise LookupError(
                f"No call of {name} was kept in this step. After `%resume 1` all are, provided that the "
                "loop calls model(x) and not model.forward(x)."
            )
        with self._in_modes_of_the_step():
            for call in calls:
                values = _first_call(call, module, name)
                if values is not None:
                    return values
        children = [join_path(name, child) for child, _ in module.named_children()]
        hint = f" Its parts are {listed(children)}." if children else ""
        raise LookupError(f"{name} was not called in this step.{hint}")

    def headline(self) -> str:
        figures = []
        if self.loss is not None:
            figures.append(f"loss {self.loss:.4g}")
        if self.grad_norm is not None:
            figures.append(f"gradient norm {self.grad_norm:.4g}")
        if self.lr is not None:
            figures.append(f"learning rate {self.lr:.3g}")
        sentences = [f"Paused in step {self.step:,}, before the update."]
        if figures:
            sentences.append(f"{', '.join(figures).capitalize()}.")
        if self.why:
            sentences.append(printable(self.why))
        return " ".join(sentences)

    def parts(self) -> list[Part]:
        if self._live is None:
            return [Text(_OVER.format(self.step), "muted")]
        parts: list[Part] = [Text(self.headline())]
        rows = _rows(".batch", self.batch)
        if rows:
            parts.append(Table(("batch", "tensor", "values"), rows))
        leaves = (name for name, module in self._modules().items() if name and not list(module.children()))
        example = next(leaves, None)
        if example is not None:
            parts.append(
                Text(f"A layer's values: torchdebug.paused()[{example!r}].input or .output", "muted")
            )
        return parts

    def __repr__(self) -> str:
        return str(self)

    def close(self) -> None:
        """Let go of the run, which is about to go on or to end."""
        self._live = None

    def _still_live(self) -> Live:
        live = None if self._live is None else self._live()
        if live is None:
            raise RuntimeError(_OVER.format(self.step))
        return live

    def _modules(self) -> dict[str, nn.Module]:
        """Return the modules by their paths, and then by their paths after their model's variable."""
        models = self._still_live().models
        first = self.model
        by_path: dict[str, nn.Module] = {}
        by_name: dict[str, nn.Module] = {}
        for variable, model in sorted(models.items(), key=lambda pair: pair[1] is not first):
            for path, module in model.named_modules(remove_duplicate=False):
                by_path.setdefault(path, module)
                by_name[join_path(variable, path)] = module
        return by_path | {name: module for name, module in by_name.items() if name not in by_path}

    def _module_at(self, typed: str) -> nn.Module:
        modules = self._modules()
        path = typed.strip().replace("[", ".").replace("]", "").strip(".")
        if path in modules:
            return modules[path]
        # A wrapper, such as PEFT's, puts names of its own in front.
        endings: dict[int, str] = {}
        for name, module in modules.items():
            if name.endswith(f".{path}"):
                endings.setdefault(id(module), name)
        names = list(endings.values())
        if len(names) == 1:
            return modules[names[0]]
        if names:
            raise LookupError(printable(f"{typed!r} could be {len(names):,} layers: {listed(names)}."))
        depth = path.count(".") + 1
        tails = {".".join(name.split(".")[-depth:]) for name in modules if name}
        close = difflib.get_close_matches(path, tails, n=3, cutoff=0)
        raise LookupError(printable(f"No layer is named {typed!r}. The nearest are {listed(close)}."))

    @contextmanager
    def _in_modes_of_the_step(self) -> Iterator[None]:
        """The user may have called `model.eval()` since, which would turn dropout off."""
        modes = self._still_live().modes
        now = [(module, module.training) for module, _ in modes]
        try:
            for module, mode in modes:
                module.training = mode
            yield
        finally:
            for module, mode in now:
                module.training = mode


@dataclass(frozen=True, repr=False)
class LayerValues(Report):
    """Copies of what one call of a layer was given and returned. Several arguments are a tuple or a dict."""

    name: str
    input: Any
    output: Any

    def parts(self) -> list[Part]:
        rows = [*_rows(".input", self.input), *_rows(".output", self.output)]
        return [Table((f"layer {printable(self.name)}", "tensor", "values"), rows)]

    def __repr__(self) -> str:
        return str(self)


class _Found(BaseException):
    """Leaves the model's forward once the layer has run. It passes any `except Exception` on the way."""


def paused() -> Paused | None:
    """Return the paused run, or None if no run is paused.

    It has `.step`, `.loss`, `.model`, `.optimizer`, `.batch`, `.lr`, which can be set, and `.stop()`.
    `paused()["encoder.layers.2"]` has that layer's `.input` and `.output` in the paused step.
    """
    return Paused.current


def _first_call(kept: KeptCall, module: nn.Module, name: str) -> LayerValues | None:
    inputs: list[Any] = []
    outputs: list[Any] = []

    def before(call: LayerCall) -> None:
        if call.module is module and not inputs:
            inputs.append(_copied(_as_one(call.args, call.kwargs)))

    def after(call: LayerCall, output: Any) -> None:
        if call.module is module:
            outputs.append(_copied(output))
            raise _Found

    with suppress(_Found):
        kept.repeat(without_graph(), watching(module, before=before, after=after))
    return LayerValues(name, inputs[0], outputs[0]) if outputs else None


def _contains(model: nn.Module | None, module: nn.Module) -> bool:
    return model is not None and any(each is module for _, each in modules_in(model))


def _as_one(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a call's data: its one positional argument, a tuple of several, or else its keywords."""
    given = tuple(each for each in args if each is not None)
    if not given:
        return dict(kwargs)
    return given[0] if len(given) == 1 else args


def _copied(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), value)


def _rows(label: str, value: object) -> list[tuple[str, str, str]]:
    """Describe the first few tensors in `value`."""
    tensors, _ = tensors_by_path(value, _MOST_ITEMS)
    rows = []
    for path, tensor in tensors[:_MOST_ROWS]:
        info = describe_tensor(tensor, values=True)
        rows.append((f"{label}{path}", str(info), str(info.values or "")))
    return rows

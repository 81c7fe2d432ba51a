"""The models and optimizers of a run, the paths of the modules, and which of them `--modules` selects."""

import difflib
import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdebug._introspect.layer_names import find_models, layer_name
from torchdebug._introspect.module_paths import ROOT, join_path, module_table, modules_in
from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.graph import roots_of, walk
from torchdebug._torch_private.module_calls import tensors_of
from torchdebug._torch_private.storages import gradient_of
from torchdebug._util.exceptions import OptionError
from torchdebug._util.text import listed, printable
from torchdebug.memory.census import among, family
from torchdebug.training.events import Subscribers
from torchdebug.training.options import Options


@dataclass(frozen=True)
class ModulePath:
    """Where a module is in its model."""

    path: str
    model: str
    """The variable that holds the whole model, or else its class."""
    is_selected: bool
    """Whether `--modules` selects it, or a module around it."""


class Models:
    """Owns what is being trained. It keeps no model or optimizer alive: a cell may build and delete many."""

    def __init__(self, options: Options, subscribers: Subscribers) -> None:
        self.expects_updates: bool | None = None
        """Whether a step ends with an optimizer's update, and not with backward. None until it is known."""
        self.runs_on_threads = False
        """Whether forward has called modules on other threads, as DataParallel does."""
        self.find_names: Callable[[], Mapping[str, nn.Module]] = dict
        """Searches the user's variables again, for a model that was built after the run began."""
        self._globs = options.modules
        self._break_globs = [each.glob for each in options.output_bounds]
        self._subscribers = subscribers
        self._stepped: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        self._first_leaves: set[int] = set()
        self._trained_names: set[str] = set()
        self._matched: set[str] = set()
        self._places: dict[nn.Module, ModulePath] = module_table()
        self._models_by_path: defaultdict[str, set[str]] = defaultdict(set)
        self._trained: dict[nn.Module, None] = module_table()

    def register(self, models: Mapping[str, nn.Module]) -> None:
        """Learn the names that the user has for models, before they are called."""
        unknown = [(name, model) for name, model in models.items() if model not in self._places]
        for name, model in find_models(unknown).items():
            if model not in self._places:
                self._add(model, name)
                self._publish(model)

    def _add(self, model: nn.Module, name: str | None = None) -> None:
        name = name or type(model).__name__
        selected: set[str] = set()
        for path, module in modules_in(model):
            self._models_by_path[path].add(name)
            matching = {glob for glob in self._globs if _matches(name, path, glob)}
            self._matched |= matching
            # A ModuleList is never called, so what is inside a match is selected too.
            if matching or (path and path.rpartition(".")[0] in selected):
                selected.add(path)
            self._places.setdefault(module, ModulePath(path or ROOT, name, path in selected))

    def known(self) -> list[nn.Module]:
        """Return the whole models, trained or not."""
        return [module for module, place in self._places.items() if place.path == ROOT]

    def named(self) -> list[tuple[str, nn.Module]]:
        return [(self._places[model].model, model) for model in self.known()]

    def name_of(self, place: ModulePath) -> str:
        """Return the name that reports give to the module at `place`."""
        return self._name(place.model, "" if place.path == ROOT else place.path)

    def name_at(self, path: str | None, module: nn.Module | None = None) -> str | None:
        """Return the name of `module`. Without it, that of `path` if just one trained model has that path."""
        if path is None:
            return None
        if module is not None and module in self._places:
            return self.name_of(self._places[module])
        path = "" if path == ROOT else path
        owners = self._models_by_path[path] & self._trained_names
        return self._name(owners.pop(), path) if len(owners) == 1 else None

    def _name(self, model: str, path: str) -> str:
        return layer_name(model, path, is_ambiguous=len(self._models_by_path[path]) > 1)

    def path_of(self, module: nn.Module) -> ModulePath | None:
        return self._places.get(module)

    def note_training(self, module: nn.Module) -> bool:
        """Note a call of `module` with gradients, and return whether it is the first."""
        if module in self._trained:
            return False
        if module not in self._places and devices_of(module):
            self.register(self.find_names())
        if module not in self._places:
            self._add(module)
        self._trained[module] = None
        self._trained_names.add(self._places[module].model)
        self._publish(module)
        return True

    def has_trained(self, module: nn.Module) -> bool:
        """Return whether it is, or is a part of, a model that has been trained."""
        path = self._places.get(module)
        return path is not None and path.model in self._trained_names

    def awaits_training(self, module: nn.Module) -> bool:
        """Return whether nothing has been trained yet, and it is a model that could be."""
        if self._trained_names or is_plain_layer(module):
            return False
        return any(each.requires_grad for each in module.parameters())

    def trained(self) -> dict[str, nn.Module]:
        """The whole models that have had a call with gradients and have weights."""
        found: dict[str, nn.Module] = {}
        for module, place in self._places.items():
            if place.path == ROOT and place.model in self._trained_names and devices_of(module):
                found[place.model if place.model not in found else f"{place.model}{len(found)}"] = module
        return found

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the parameters of the trained models, with the names that reports give them."""
        for name, model in self.trained().items():
            for key, parameter in model.named_parameters():
                path, _, attribute = key.rpartition(".")
                yield f"{self._name(name, path)}.{attribute}", parameter

    def note_backward(self, roots: Iterable[Any]) -> None:
        """If no module is trained, take the leaves of the first backward for the weights."""
        if not self._first_leaves and not self._stepped and next(self.parameters(), None) is None:
            nodes = walk(roots_of(roots))
            self._first_leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}

    def note_update(self, optimizer: Optimizer) -> None:
        self.expects_updates = True
        self._stepped[optimizer] = None

    def optimizers(self) -> list[Optimizer]:
        """Return the optimizers that have stepped; before any has, the newest that holds trained weights."""
        if self._stepped:
            return list(self._stepped)
        weights = {id(parameter) for _, parameter in self.parameters()} or self._first_leaves
        found = [each for each in among(gc.get_objects(), family(Optimizer)) if "param_groups" in vars(each)]
        return [each for each in found if not weights or weights & set(map(id, parameters_of(each)))][-1:]

    def tensors(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Return the weights, their gradients and the optimizers' state. A tensor may occur twice."""
        optimizers = self.optimizers()
        weights: list[Tensor] = [weight for model in self.known() for weight in model.parameters()]
        weights += [weight for optimizer in optimizers for weight in parameters_of(optimizer)]
        gradients = [gradient for gradient in map(gradient_of, weights) if gradient is not None]
        entries = [entry for optimizer in optimizers for entry in optimizer.state.values()]
        return weights, gradients, list(tensors_in(entries, 2))

    def has_optimizer(self) -> bool:
        if self.expects_updates is None:
            self.expects_updates = bool(self.optimizers())
        return self.expects_updates

    def matches(self, module: nn.Module, glob: str) -> bool:
        place = self._places.get(module)
        return place is not None and _matches(place.model, "" if place.path == ROOT else place.path, glob)

    def check_globs(self) -> None:
        """Raise `OptionError` if a glob of `--modules` or `--break` has matched no module."""
        for glob in self._globs:
            if glob not in self._matched:
                raise self._no_match("--modules", glob)
        for glob in self._break_globs:
            if not any(self.matches(module, glob) for module in self._places):
                raise self._no_match("--break", glob)

    def _no_match(self, option: str, glob: str) -> OptionError:
        paths = [place.path for place in self._places.values() if place.path != ROOT]
        shallowest = sorted(paths, key=lambda path: path.count("."))
        close = difflib.get_close_matches(glob, paths, n=3, cutoff=0.5) or shallowest
        like = printable(listed(close[:3]))
        hint = f"paths look like {like}" if close else "the cell calls no module with children"
        return OptionError(f"{option} {glob!r} matches no module; {hint} (see model.named_modules())")

    def _publish(self, model: nn.Module) -> None:
        for each in self._subscribers:
            each.model_found(model)


def _matches(model: str, path: str, glob: str) -> bool:
    """A glob may be written with or without the model's variable in front."""
    return fnmatchcase(path or model, glob) or fnmatchcase(join_path(model, path), glob)


def devices_of(module: nn.Module) -> list[torch.device]:
    """Return where it is trained: its accelerators if it has any. The list is empty if it has no weights."""
    devices = list(dict.fromkeys(parameter.device for parameter in module.parameters()))
    return [device for device in devices if device.type not in ("cpu", "meta")] or devices[:1]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_plain_layer(module: nn.Module) -> bool:
    """Return whether it is one of torch's own modules, with no children."""
    return type(module).__module__.startswith("torch.nn.") and next(module.children(), None) is None


def is_stateless(module: nn.Module) -> bool:
    """Return whether it is one of torch's losses, activations or the like."""
    return is_plain_layer(module) and not tensors_of(module)

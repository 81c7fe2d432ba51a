"""The models of a run, the paths of their modules, and which of them `--modules` selects."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torchdebug._exceptions import OptionError
from torchdebug._introspect.module_paths import ROOT, modules_in
from torchdebug._text import listed


@dataclass(frozen=True)
class Place:
    path: str
    model: str
    """The variable that holds the whole model, or else its class."""
    is_selected: bool


class Models:
    """Holds no model alive: a cell may build and delete many."""

    def __init__(self, globs: Sequence[str]) -> None:
        self._globs = globs
        self._matched: set[str] = set()
        self._places: WeakKeyDictionary[nn.Module, Place] = WeakKeyDictionary()
        self._trained: WeakKeyDictionary[nn.Module, None] = WeakKeyDictionary()

    def add(self, model: nn.Module, name: str | None = None) -> None:
        name = name or type(model).__name__
        selected: set[str] = set()
        for path, module in modules_in(model):
            spellings = (path, f"{name}.{path}") if path else (name,)
            matching = {glob for glob in self._globs if any(fnmatchcase(each, glob) for each in spellings)}
            self._matched |= matching
            # A ModuleList is never called, so what is inside a match is selected too.
            if matching or (path and path.rpartition(".")[0] in selected):
                selected.add(path)
            self._places.setdefault(module, Place(path or ROOT, name, path in selected))

    def known(self) -> list[nn.Module]:
        return [module for module, place in self._places.items() if place.path == ROOT]

    def place(self, module: nn.Module) -> Place | None:
        return self._places.get(module)

    def note_training(self, module: nn.Module) -> bool:
        """Returns whether this is the first time."""
        if module in self._trained:
            return False
        if module not in self._places:
            self.add(module)
        self._trained[module] = None
        return True

    def trained(self) -> dict[str, nn.Module]:
        """The whole models that have had a call with gradients and have weights."""
        names = {self._places[module].model for module in self._trained}
        found: dict[str, nn.Module] = {}
        for module, place in self._places.items():
            if place.path == ROOT and place.model in names and device_of(module) is not None:
                found[place.model if place.model not in found else f"{place.model}{len(found)}"] = module
        return found

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        models = self.trained()
        for name, model in models.items():
            yield from model.named_parameters(prefix=name if len(models) > 1 else "")

    def check_globs(self) -> None:
        if (glob := next((glob for glob in self._globs if glob not in self._matched), None)) is None:
            return
        paths = [place.path for place in self._places.values() if place.path != ROOT]
        close = difflib.get_close_matches(glob, paths, n=3, cutoff=0.5) or sorted(
            paths, key=lambda path: path.count(".")
        )
        hint = f"paths look like {listed(close[:3])}" if close else "the cell calls no module with children"
        raise OptionError(f"--modules {glob!r} matches no module; {hint} (see model.named_modules())")


def device_of(module: nn.Module) -> torch.device | None:
    """Where it is trained: an accelerator if any of it is on one."""
    devices = dict.fromkeys(parameter.device for parameter in module.parameters())
    return next(
        (device for device in devices if device.type not in ("cpu", "meta")), next(iter(devices), None)
    )


def is_plain_layer(module: nn.Module) -> bool:
    """One of torch's own, with no children."""
    return type(module).__module__.startswith("torch.nn.") and next(module.children(), None) is None


def tensors_in(value: object, depth: int) -> Iterator[Tensor]:
    """Those of a batch or of a call's arguments, through at most `depth` containers."""
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)

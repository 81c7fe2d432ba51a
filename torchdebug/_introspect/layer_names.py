"""Finds the variable that holds a model, and spells the names of its layers. Every report uses this.

    names = ModelNames(namespace.items())
    layer = names.locate(model[0])
    layer.name        # "model.0", for the user to read
    layer.path        # "0", as in `named_modules()`, for data fields
    layer.expression  # "model[0]", for advice that is code

These objects keep the models alive. Code that must not can store strings, and call `layer_name` itself.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from torchdebug._introspect.module_paths import class_name, join_path, module_at, modules_in, routes_to
from torchdebug._introspect.peek import attribute
from torchdebug._torch_private.module_calls import is_module


def layer_name(variable: str, path: str, *, is_ambiguous: bool = False) -> str:
    """Return the dotted path, after the model's variable if the path alone would not identify the layer.

    That is so if the path is empty, starts with a number, or `is_ambiguous`: another model has it too.
    """
    if not path or path[0].isdigit() or is_ambiguous:
        return join_path(variable, path)
    return path


def as_expression(name: str) -> str:
    """Turn `model.0.cache` into `model[0].cache`, which Python can evaluate."""
    return re.sub(r"\.(\d+)(?=[.\[]|$)", r"[\1]", name)


def find_models(variables: Iterable[tuple[str, object]]) -> dict[str, nn.Module]:
    """Return the modules in `variables`, or in their `.model`, that are no part of another, largest first.

    Each is under its first name. One that is known only as `self`, or whose name is taken, has its class's.
    """
    variables = list(variables)
    candidates = [(name, value) for name, value in variables if name != "self"]
    candidates += [(f"{name}.model", attribute(value, "model")) for name, value in variables]
    candidates += [(class_name(value), value) for name, value in variables if is_module(value)]
    modules = [(name, value) for name, value in candidates if is_module(value)]
    distinct = {id(module): module for _, module in modules}
    parts = {key: {id(part) for _, part in modules_in(module)} for key, module in distinct.items()}
    models: dict[str, nn.Module] = {}
    covered: set[int] = set()
    for name, module in sorted(modules, key=lambda pair: -len(parts[id(pair[1])])):
        if id(module) not in covered:
            covered |= parts[id(module)]
            free = next((each for each in (name, class_name(module)) if each not in models), None)
            models[free or f"{name}{len(models)}"] = module
    return models


class ModelNames:
    """The models that some variables hold, by name."""

    def __init__(self, variables: Iterable[tuple[str, object]]) -> None:
        self.models = find_models(variables)

    def locate(self, module: nn.Module, root: nn.Module | None = None) -> "Layer":
        """Find `module` in one of the models, or else in `root`. Failing that, it is a model by itself."""
        for model in (*self.models.values(), root):
            if model is not None and (routes := routes_to(module, model)):
                return Layer(self, model, routes[0].path)
        return Layer(self, module, "")


@dataclass(frozen=True)
class Layer:
    """A module, identified by its model and its path in that model."""

    names: ModelNames
    model: nn.Module
    path: str

    @property
    def variable(self) -> str:
        """The variable that holds the model, or else the model's class."""
        holders = (name for name, model in self.names.models.items() if model is self.model)
        return next(holders, class_name(self.model))

    @property
    def name(self) -> str:
        others = (model for model in self.names.models.values() if model is not self.model)
        is_ambiguous = any(module_at(model, self.path) is not None for model in others)
        return layer_name(self.variable, self.path, is_ambiguous=is_ambiguous)

    @property
    def expression(self) -> str:
        return as_expression(join_path(self.variable, self.path))

    def __str__(self) -> str:
        """The name as a sentence holds it. A bare variable gets backticks, or it would read as a word."""
        return self.name if self.path else f"`{self.name}`"

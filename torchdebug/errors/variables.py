"""The tensors and models that a failure's frames can reach, by the names that a user would type."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import nn

from torchdebug._introspect.frames import Frame
from torchdebug._introspect.module_paths import modules_in
from torchdebug._introspect.peek import attribute, is_a
from torchdebug._introspect.tensors import tensors_by_path
from torchdebug._torch_private.module_calls import is_module, plain_attributes_of, tensors_of

_HIDDEN = re.compile(r"_+|_\d+|_i+\d*|_[iod]h|In|Out|__\w+__|_torchdebug.*|\..*")
_MOST_FRAMES = 40
_MOST_ENTRIES = 32


def is_hidden(name: str) -> bool:
    """Whether `name` is IPython's, Python's or torchdebug's, and not the user's."""
    return bool(_HIDDEN.fullmatch(name))


def tensors_among(values: Mapping[str, object], depth: int = 2) -> dict[str, torch.Tensor]:
    """Return the tensors among `values` and the first few inside each container, by names like `batch[0]`."""
    return {
        name + path: tensor
        for name, value in values.items()
        for path, tensor in tensors_by_path(value, _MOST_ENTRIES**2, depth=depth, width=_MOST_ENTRIES)[0]
    }


class Variables:
    """An index of the models and tensors in a traceback's frames, used to name them as the user would."""

    def __init__(self, frames: Sequence[Frame]) -> None:
        middle = range(_MOST_FRAMES // 2, len(frames) - _MOST_FRAMES // 2)
        self._frames = [frame for index, frame in enumerate(frames) if index not in middle]

    @cached_property
    def named(self) -> list[tuple[str, object]]:
        """The variables of every frame outside torch, innermost first, and the user's globals."""
        frames = [frame for frame in reversed(self._frames) if frame.library != "torch"]
        scopes = [frame.locals for frame in frames]
        scopes += [frame.live.f_globals for frame in frames if frame.library is None]
        distinct = {id(scope): scope for scope in scopes}.values()
        pairs = (pair for scope in distinct for pair in list(scope.items()))
        return [(name, value) for name, value in pairs if type(name) is str and not is_hidden(name)]

    @cached_property
    def models(self) -> dict[str, nn.Module]:
        """The modules in variables, or in a trainer's `self.model`, that are not part of another."""
        found: dict[int, tuple[str, nn.Module]] = {}
        for name, value in self.named:
            if is_module(value):
                found[id(value)] = name, value
            elif name == "self" and is_module(model := attribute(value, "model")):
                found.setdefault(id(model), ("self.model", model))
        inner: set[int] = set()
        for key, (_, module) in found.items():
            if key not in inner:
                inner.update(id(part) for path, part in modules_in(module) if path)
        return {name: module for key, (name, module) in found.items() if key not in inner}

    @cached_property
    def modules(self) -> list[tuple[nn.Module, str, nn.Module]]:
        """Each model with the path and the module of each of its parts, itself included."""
        return [(model, *part) for model in self.models.values() for part in modules_in(model)]

    @cached_property
    def owners(self) -> dict[int, tuple[nn.Module, str, str]]:
        """By the `id` of a parameter or buffer: its model, its module's path and its own name."""
        owners: dict[int, tuple[nn.Module, str, str]] = {}
        for model, path, module in self.modules:
            for name, tensor in tensors_of(module).items():
                owners.setdefault(id(tensor), (model, path, name))
        return owners

    @cached_property
    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        return [pair for name, value in self.named for pair in tensors_among({name: value}).items()]

    def parameters(self) -> Iterator[torch.Tensor]:
        tensors = (tensor for *_, module in self.modules for tensor in tensors_of(module).values())
        return (tensor for tensor in tensors if is_a(tensor, nn.Parameter))

    def attributes(self) -> Iterator[tuple[nn.Module, str, nn.Module, str, torch.Tensor]]:
        """Each tensor that a module keeps, after the model, the module's path, the module and the name."""
        for model, path, module in self.modules:
            for name, value in (plain_attributes_of(module) | tensors_of(module)).items():
                if is_a(value, torch.Tensor, list, tuple, dict):
                    for tensor in tensors_among({name: value}).values():
                        yield model, path, module, name, tensor

    def parameter_name(self, tensor: object) -> str | None:
        _, path, name = self.owners.get(id(tensor), (None, "", None))
        return name and (f"{path}.{name}" if path else name)

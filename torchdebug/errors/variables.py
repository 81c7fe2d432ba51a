"""The tensors and models that a failure's frames can reach, by the names that a user would type."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import nn

from torchdebug._introspect.frames import Frame
from torchdebug._introspect.layer_names import Layer, ModelNames
from torchdebug._introspect.module_paths import modules_in, weights_in
from torchdebug._introspect.peek import is_a
from torchdebug._introspect.tensors import tensors_by_path
from torchdebug._torch_private.module_calls import plain_attributes_of, tensors_of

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
        kept = [frame for index, frame in enumerate(frames) if index not in middle]
        self._frames = [frame for frame in reversed(kept) if frame.library != "torch"]

    @cached_property
    def names(self) -> ModelNames:
        """The models. The user's own name for one comes before a library's."""
        users = [frame for frame in self._frames if frame.library is None]
        return ModelNames([*_variables_in(users), *_variables_in(self._frames)])

    @cached_property
    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        found: list[tuple[str, torch.Tensor]] = []
        for name, value in _variables_in(self._frames):
            found += tensors_among({name: value}).items()
        return found

    @cached_property
    def modules(self) -> list[tuple[Layer, nn.Module]]:
        """Every module of every model, the models themselves included."""
        return [
            (Layer(self.names, model, path), module)
            for model in self.names.models.values()
            for path, module in modules_in(model)
        ]

    @cached_property
    def owners(self) -> dict[int, tuple[Layer, str]]:
        """Maps the `id` of a parameter or buffer to its layer and its attribute."""
        owners: dict[int, tuple[Layer, str]] = {}
        for layer, module in self.modules:
            for name, tensor in tensors_of(module).items():
                owners.setdefault(id(tensor), (layer, name))
        return owners

    def layer_of(self, module: object) -> Layer | None:
        return next((layer for layer, each in self.modules if each is module), None)

    def parameters(self) -> Iterator[torch.Tensor]:
        for model in self.names.models.values():
            yield from (tensor for tensor in weights_in(model) if is_a(tensor, nn.Parameter))

    def attributes(self) -> Iterator[tuple[Layer, nn.Module, str, torch.Tensor]]:
        """Yield the layer, the module, the attribute and the tensor, for each tensor that a module keeps."""
        for layer, module in self.modules:
            for name, value in (plain_attributes_of(module) | tensors_of(module)).items():
                if is_a(value, torch.Tensor, list, tuple, dict):
                    for tensor in tensors_among({name: value}).values():
                        yield layer, module, name, tensor

    def parameter_name(self, tensor: object) -> str | None:
        if id(tensor) not in self.owners:
            return None
        layer, name = self.owners[id(tensor)]
        return f"{layer.name}.{name}"


def _variables_in(frames: Sequence[Frame]) -> list[tuple[str, object]]:
    """Return the frames' local variables, and then the globals of the user's code."""
    scopes = [frame.locals for frame in frames]
    scopes += [frame.live.f_globals for frame in frames if frame.library is None]
    distinct = {id(scope): scope for scope in scopes}.values()
    pairs = (pair for scope in distinct for pair in list(scope.items()))
    return [(name, value) for name, value in pairs if type(name) is str and not is_hidden(name)]

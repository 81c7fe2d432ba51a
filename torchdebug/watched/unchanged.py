"""Undoing all that a call of a model changes: generators, buffers, weights, attributes and its inputs."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from torchdebug._introspect.module_paths import modules_in, weights_in
from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private import unavailable
from torchdebug._torch_private.dispatch import WATCHING, WriteMode, unobserved
from torchdebug._torch_private.operators import Operator
from torchdebug._torch_private.sharing import CHECKPOINTING
from torchdebug._util.exceptions import UnavailableError
from torchdebug._util.randomness import GENERATORS, Randomness
from torchdebug.recompute.kept import as_bytes
from torchdebug.recompute.saved import plain_storage

_DEEPEST_INPUT = 6


@contextmanager
def unchanged(*models: nn.Module, inputs: object = ()) -> Iterator[None]:
    """Afterwards, put the random generators, the `models` and the tensors in `inputs` back as they were.

    A tensor is copied only if it is written. A module's lists, dicts and sets are restored one level deep.
    Raises `ValueError` for a lazy module that has no weights yet, as its first call cannot be undone.
    """
    reason = unavailable(WATCHING) or unavailable(CHECKPOINTING)
    if reason:
        raise UnavailableError(reason)
    modules = [module for model in models for _, module in modules_in(model)]
    weights = [weight for model in models for weight in weights_in(model)]
    if any(nn.parameter.is_lazy(weight) for weight in weights):
        raise ValueError("the model has lazy layers with no weights yet; call it once first")
    attributes = [value for module in modules for value in vars(module).values()]
    tensors = [*weights, *tensors_in(attributes, 1), *tensors_in(inputs, _DEEPEST_INPUT)]
    with ExitStack() as undo:
        undo.callback(Randomness(each for each in attributes if isinstance(each, GENERATORS)).restore)
        for module in modules:
            undo.callback(_Attributes(module).restore)
        undo.enter_context(_restoring_values(tensors))
        yield


class _Attributes:
    """A module's attributes, with the contents of those that are containers. Its tables are among them."""

    def __init__(self, module: nn.Module) -> None:
        attributes = vars(module)
        containers = [each for each in attributes.values() if isinstance(each, dict | list | set | deque)]
        self._saved: list[tuple[Any, Any]] = [(each, copy.copy(each)) for each in (attributes, *containers)]

    def restore(self) -> None:
        for container, contents in self._saved:
            if _identities(container) == _identities(contents):
                continue
            container.clear()
            if isinstance(container, dict | set):
                container.update(contents)
            else:
                container.extend(contents)


def _identities(container: Any) -> list[int]:
    items = container.values() if isinstance(container, dict) else container
    return list(map(id, items))


class _CopyBeforeWrite(WriteMode):
    def __init__(self, storages: Iterable[UntypedStorage]) -> None:
        super().__init__()
        self._unwritten = {id(storage): storage for storage in storages}
        self.copies: list[tuple[Tensor, Tensor]] = []
        """The bytes of each storage that has been written, and a copy from before."""

    def before_write(self, storage: UntypedStorage, tensor: Tensor, operator: Operator) -> None:
        if self._unwritten.pop(id(storage), None) is not None:
            with unobserved():
                contents = as_bytes(storage)
                self.copies.append((contents, contents.clone()))


@contextmanager
def _restoring_values(tensors: list[Tensor]) -> Iterator[None]:
    """Undo writes in place, and assignments to `.data`. Restoring bumps no version."""
    plain = [tensor for tensor in tensors if plain_storage(tensor) is not None]
    aliases = [tensor.detach() for tensor in plain]
    mode = _CopyBeforeWrite(alias.untyped_storage() for alias in aliases)
    try:
        mode.start()
        yield
    finally:
        mode.stop()
        with unobserved(), torch.inference_mode():
            for contents, before in mode.copies:
                contents.copy_(before)
        for tensor, alias in zip(plain, aliases, strict=True):
            if tensor.untyped_storage() is not alias.untyped_storage():
                tensor.data = alias

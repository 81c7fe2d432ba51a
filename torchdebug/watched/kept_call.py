"""A call of a model, noted so that it can be made again with the same result."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from torchdebug._introspect.tensors import map_tensors
from torchdebug._torch_private.sharing import alias
from torchdebug._util.randomness import Randomness
from torchdebug.watched.unchanged import unchanged

_ACCELERATOR = torch.accelerator.current_accelerator()
_DEVICE_TYPES = ("cpu",) if _ACCELERATOR is None else ("cpu", _ACCELERATOR.type)


class KeptCall:
    """The arguments of a call that is about to be made, with the state of the generators and of autocast.

    It copies no tensor, and holds neither the module nor the graph behind an argument.
    """

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._module = weakref.ref(module)
        self.args: tuple[Any, ...] = map_tensors(_without_graph, args)
        self.kwargs: dict[str, Any] = map_tensors(_without_graph, kwargs)
        self._randomness = Randomness()
        self._is_grad_enabled = torch.is_grad_enabled()
        self._autocast = {
            kind: torch.get_autocast_dtype(kind) for kind in _DEVICE_TYPES if torch.is_autocast_enabled(kind)
        }

    @property
    def module(self) -> nn.Module | None:
        """None if the user has deleted it."""
        return self._module()

    def repeat(self, *around: AbstractContextManager[object]) -> Any:
        """Make the call again inside the contexts `around`, and then undo all that it changed.

        It gives the same values for as long as the weights are the same.
        """
        module = self.module
        assert module is not None
        with unchanged(module, inputs=(self.args, self.kwargs)):
            return self.call_with(self.args, self.kwargs, *around)

    def call_with(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], *around: AbstractContextManager[object]
    ) -> Any:
        """Call the module on these arguments, with the generators and autocast as they were. Undo nothing."""
        module = self.module
        assert module is not None
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._is_grad_enabled))
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            for context in around:
                stack.enter_context(context)
            self._randomness.restore()
            if isinstance(module, nn.parallel.DistributedDataParallel):  # It would wait for the other ranks.
                module = module.module
            return module(*args, **kwargs)


@contextmanager
def with_usual_switches() -> Iterator[None]:
    """Turn gradients on and autocast off for the block, as they are in a new cell."""
    enabled = [kind for kind in _DEVICE_TYPES if torch.is_autocast_enabled(kind)]
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        for kind in enabled:
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _without_graph(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.grad_fn is None else alias(tensor)

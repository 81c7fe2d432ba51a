"""Calling each model on its own copy of the arguments, and leaving it as it was."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchdebug._introspect.module_paths import weights_in
from torchdebug.watched.hooks import Arguments
from torchdebug.watched.unchanged import unchanged


class Model:
    """One of the two models. Its `role` is "reference" or "candidate"."""

    def __init__(self, module: nn.Module, role: str) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"the {role} must be an nn.Module, not {type(module).__name__}. Load a state dict into its "
                "model, or wrap a function in a module that holds the layers it calls."
            )
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        if any(map(nn.parameter.is_lazy, weights_in(module))):
            raise ValueError(f"the {role} has lazy layers with no weights yet; call it once first")
        weights = [each for each in weights_in(module) if each.is_floating_point()]
        if any(each.is_meta for each in weights):
            raise ValueError(
                f"the {role} has weights on the meta device, which hold no values; load them first"
            )
        self.module = module
        self.role = role
        self.device = weights[0].device if weights else torch.device("cpu")
        self.dtype = weights[0].dtype if weights else torch.get_default_dtype()

    def call(self, arguments: Arguments, other: "Model", watcher: AbstractContextManager[object]) -> Any:
        """Call the model inside `watcher`. Tensors made for the `other` get this one's device and dtype."""

        def convert(tensor: Tensor) -> Tensor:
            device = self.device if tensor.device == other.device else tensor.device
            dtype = self.dtype if tensor.dtype == other.dtype else tensor.dtype
            return tensor.detach().to(device, dtype, copy=True)

        with _Converting(convert):  # The copy is deep because a call appends to a cache of keys and values.
            args, kwargs = copy.deepcopy(arguments)
        with unchanged(self.module), torch.no_grad(), _without_fast_path(), watcher:
            return self.module(*args, **kwargs)


def attention_mask(model: nn.Module, arguments: Arguments) -> Tensor | None:
    """Return which positions are not padding, if the call has Hugging Face's `attention_mask`."""
    args, kwargs = arguments
    mask = kwargs.get("attention_mask")
    if mask is None and not isinstance(model, torch.jit.ScriptModule):
        names = inspect.signature(model.forward).parameters
        mask = dict(zip(names, args, strict=False)).get("attention_mask")
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return None
    mask = mask.cpu()
    return mask == 1 if mask.unique().tolist() == [0, 1] else None


class _Converting(TorchFunctionMode):
    """Has `deepcopy` convert each tensor that it meets."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._convert = convert

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__:
            return self._convert(args[0])
        return function(*args, **(kwargs or {}))


@contextmanager
def _without_fast_path() -> Iterator[None]:
    """On its fast path `nn.TransformerEncoder` hands its layers nested tensors."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)

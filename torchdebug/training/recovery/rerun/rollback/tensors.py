"""The tensors that a unit can reach. Each is copied, or else watched so that a change is refused by name."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchdebug._torch_private.dispatch import has_own_dispatch, unobserved
from torchdebug._torch_private.sharing import DATA, version
from torchdebug._torch_private.training import hooks_of
from torchdebug.training.recovery.rerun.rollback.containers import refill_dict
from torchdebug.training.recovery.rerun.rollback.usage import items_of

# A name, or a parent's label with an attribute (a string) or a key (in a list). Spelt out only when needed.
Label: TypeAlias = "str | tuple[Label, Any]"


def spell(label: Label) -> str:
    if isinstance(label, str):
        return label
    parent, step = label
    return f"{spell(parent)}.{step}" if isinstance(step, str) else f"{spell(parent)}[{step[0]!r}]"


def path_of(label: Label, name: str) -> str:
    """As `Usage.mutated` spells it. Changing a container is no reason to copy the tensors in it."""
    return items_of(path_of(label[0], name)) if isinstance(label, tuple) and type(label[1]) is list else name


class Tensors:
    def __init__(self) -> None:
        self._watched: dict[int, tuple[Label, Tensor, int]] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._graphs: list[tuple[Label, Tensor, object]] = []
        self._unbuilt: list[tuple[Label, Tensor]] = []
        self._aliases: dict[int, Tensor] = {}
        self._written: set[int] = set()
        self._settings: list[tuple[Tensor, bool, dict[int, Any]]] = []

    def keep_settings(self, weight: Tensor) -> None:
        """A step may freeze a weight or give it a hook, and fail before it has undone that."""
        if type(weight) is torch.nn.Parameter or not is_lazy(weight):
            self._settings.append((weight, weight.requires_grad, dict(hooks_of(weight))))

    def watch(self, label: Label, tensor: Tensor) -> None:
        if type(tensor) is not torch.nn.Parameter and is_lazy(tensor):
            self._unbuilt.append((label, tensor))
        elif not tensor.is_inference():
            self._watched[id(tensor)] = label, tensor, version(tensor)

    def copy(self, label: Label, tensor: Tensor, *, to_host: bool = False) -> None:
        if not is_copyable(tensor):
            self.watch(label, tensor)
            return
        with unobserved():  # Our copies are not the user's memory, and must not count against a limit.
            self._copies.append((tensor, tensor.to("cpu", copy=True) if to_host else tensor.clone()))
        if not isinstance(tensor, torch.nn.Parameter):
            self._graphs.append((label, tensor, tensor.grad_fn))

    def data_taken(self, tensor: Tensor, data: Tensor) -> None:
        """`tensor.data` has a version counter of its own, which starts at 0."""
        if (key := id(tensor)) in self._watched:
            if key in self._aliases and version(self._aliases[key]):
                self._written.add(key)
            self._aliases[key] = data

    def data_replaced(self, tensor: Tensor, data: Tensor) -> None:
        is_moved = data is tensor or data.device != tensor.device
        if id(tensor) in self._watched and not is_moved:
            self._written.add(id(tensor))

    def why_not_restorable(self) -> Iterator[str]:
        for key, (label, tensor, before) in self._watched.items():
            through_data = key in self._written or (key in self._aliases and version(self._aliases[key]))
            if through_data or version(tensor) != before:
                hint = "; --snapshot step keeps a copy" if is_weight(tensor) else ""
                yield f"{spell(label)} was overwritten in place{hint}"
        for label, tensor, node in self._graphs:
            if tensor.grad_fn not in (node, None):  # The retry detaches it again, to no effect.
                yield f"{spell(label)} was joined to the step's graph in place; add .item() to it"
        for label, tensor in self._unbuilt:
            if not is_lazy(tensor):
                yield f"the lazy parameter {spell(label)} was initialised; call the model once first"

    def forget_graph(self, tensor: Tensor) -> None:
        """For a tensor that the caller restores by putting another in its place."""
        self._graphs = [entry for entry in self._graphs if entry[1] is not tensor]

    def restore(self) -> None:
        for weight, requires_grad, hooks in self._settings:
            if weight.requires_grad != requires_grad and weight.is_leaf:
                weight.requires_grad = requires_grad
            refill_dict(hooks_of(weight), hooks)
        with unobserved():
            for tensor, copy in reversed(self._copies):
                data = DATA.__get__(tensor)
                if data.shape == copy.shape and data.dtype == copy.dtype:
                    data.copy_(copy)
                else:
                    DATA.__set__(tensor, copy.to(tensor.device, copy=True))


def put_gradient(weight: Tensor) -> Callable[[], None]:
    """Copy the weight's gradient to the host, and return how to put it back."""
    with unobserved():
        saved = None if weight.grad is None else weight.grad.to("cpu", copy=True)

    def put() -> None:
        if saved is not None and weight.grad is not None and not saved.is_sparse:
            weight.grad.detach().copy_(saved)  # It may be a view of one of DDP's buckets.
        else:
            weight.grad = None if saved is None else saved.to(weight.device, copy=True)

    return put


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def is_copyable(tensor: Tensor) -> bool:
    if is_lazy(tensor) or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    if has_own_dispatch(tensor) or tensor.is_meta or tensor.is_inference() or 0 in tensor.stride():
        return False
    return tensor.untyped_storage().nbytes() >= tensor.nbytes  # FSDP frees the storage under its weights.

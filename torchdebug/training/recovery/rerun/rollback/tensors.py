"""The tensors that a step can reach. Each is copied, or else watched so that a change is refused by name."""

import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.dispatch import has_own_dispatch, unobserved
from torchdebug._torch_private.sharing import DATA, version
from torchdebug._torch_private.storages import storages_of
from torchdebug._torch_private.training import hooks_of
from torchdebug._util.sizes import KIB, MIB
from torchdebug.memory.tracker import UNCOUNTED

Label: TypeAlias = "str | tuple[Label, Any]"
"""The way to an object: a variable, or a label with an attribute (a string) or a key (in a list)."""

_LARGEST_COPIED = 4 * KIB
_LARGEST_BUFFER_COPIED = MIB
MOST_COPIED = 256
"""Apart from buffers. A dataset may have thousands of small tensors, and each step would copy them all."""


def spell(label: Label) -> str:
    """Return the label as Python code. Few are ever needed, so none is built during the walk."""
    if isinstance(label, str):
        return label
    parent, step = label
    return f"{spell(parent)}.{step}" if isinstance(step, str) else f"{spell(parent)}[{step[0]!r}]"


class Tensors:
    """Copies small tensors. With `snapshot` it also copies weights, gradients and buffers, to the host."""

    def __init__(self, *, snapshot: bool) -> None:
        self.may_meet_numpy = False
        """Whether the step's code turns tensors into arrays. A write through one bumps no version."""
        self._snapshot = snapshot
        self._added: list[tuple[Label, Tensor, bool]] = []
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._watched: dict[int, tuple[Label, Tensor, int]] = {}
        self._graphs: list[tuple[Label, Tensor, object]] = []
        """Each copied tensor with its `grad_fn`, which a copy of its values cannot bring back."""
        self._lazy: list[tuple[Label, Tensor]] = []
        self._unwatchable: list[Label] = []
        """Tensors made under `inference_mode`, which have no version counter."""
        self._without_gradient: list[Tensor] = []
        """Tensors that required no gradient, such as a batch. The step may ask for one."""
        self._weights: list[tuple[Tensor, bool, bool]] = []
        """Each with whether it required a gradient, and whether it had hooks."""
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._data_aliases: dict[int, Tensor] = {}
        self._written_through_data: set[int] = set()
        self._given_other_data: set[int] = set()
        """Copied tensors whose `.data` was assigned. Their memory may now be another tensor's too."""

    def add(self, label: Label, tensor: Tensor, *, is_buffer: bool) -> None:
        """Save a weight now. Any other tensor waits for `save_added`."""
        if type(tensor) is not torch.nn.Parameter and is_lazy(tensor):
            self._lazy.append((label, tensor))
        elif not is_weight(tensor):
            self._added.append((label, tensor, is_buffer))
            if not tensor.requires_grad:
                self._without_gradient.append(tensor)
        else:
            self._weights.append((tensor, tensor.requires_grad, bool(hooks_of(tensor))))
            if self._snapshot:
                self._copy(label, tensor)
                with unobserved():
                    gradient = None if tensor.grad is None else _copy_on_host(tensor.grad)
                self._gradients.append((tensor, gradient))
            else:
                self.watch(label, tensor)

    def save_added(self) -> None:
        """Call this after the walk. A snapshot takes in tensors shaped like a weight, such as an EMA's."""
        shapes = {weight.shape for weight, _ in self._gradients}
        others = 0
        for label, tensor, is_buffer in self._added:  # Those nearest to the step's variables come first.
            size = tensor.numel() * tensor.itemsize
            if is_buffer:
                is_small = size <= _LARGEST_BUFFER_COPIED
            else:
                others += 1
                is_small = size <= _LARGEST_COPIED and others <= MOST_COPIED
            is_model_state = is_buffer or (not tensor.is_nested and tensor.shape in shapes)
            if is_small or (self._snapshot and is_model_state):
                self._copy(label, tensor)
            else:
                self.watch(label, tensor)
        self._added.clear()

    def copy_all(self, label: Label, container: object) -> None:
        for tensor in tensors_in(container, 2):
            self._copy(label, tensor)

    def watch(self, label: Label, tensor: Tensor) -> None:
        if id(tensor) in self._copies:
            return
        if tensor.is_inference():
            self._unwatchable.append(label)
        else:
            self._watched[id(tensor)] = (label, tensor, version(tensor))

    def data_taken(self, tensor: Tensor, data: Tensor) -> None:
        """`tensor.data` has a version counter of its own, which starts at 0."""
        if id(tensor) in self._watched:
            if self._is_written_through_data(tensor):
                self._written_through_data.add(id(tensor))
            self._data_aliases[id(tensor)] = data

    def data_replaced(self, tensor: Tensor, data: Tensor) -> None:
        is_moved = data is tensor or data.device != tensor.device
        if id(tensor) in self._watched and not is_moved:
            self._written_through_data.add(id(tensor))
        if id(tensor) in self._copies and not is_moved:
            self._given_other_data.add(id(tensor))

    def why_not_restorable(self) -> Iterator[str]:
        for label, tensor, old_version in self._watched.values():
            if version(tensor) != old_version or self._is_written_through_data(tensor):
                way_out = "--snapshot step keeps a copy" if is_weight(tensor) else "change a copy of it"
                yield f"{spell(label)} was overwritten in place; {way_out}"
            elif self.may_meet_numpy and _is_shared_with_numpy(tensor):
                yield f"{spell(label)} shares its memory with NumPy, which may have changed it"
        for label in self._unwatchable:
            yield f"{spell(label)} was made under inference_mode, which hides a write to it; use no_grad"
        for label, tensor, node in self._graphs:
            if tensor.grad_fn not in (node, None):  # If it was detached, the retry detaches it again.
                yield f"{spell(label)} was joined to the step's graph in place; add .item() to it"
        for label, tensor in self._lazy:
            if not is_lazy(tensor):
                yield f"the lazy parameter {spell(label)} was initialised; call the model once first"

    def restore(self) -> None:
        for weight, requires_grad, had_hooks in self._weights:
            if weight.requires_grad != requires_grad and weight.is_leaf:
                weight.requires_grad = requires_grad
            if not had_hooks:
                hooks_of(weight).clear()
        for tensor in self._without_gradient:
            if tensor.requires_grad and tensor.is_leaf:
                tensor.requires_grad = False
                tensor.grad = None
        with unobserved():
            for tensor, copy in reversed(self._copies.values()):
                with torch.inference_mode() if tensor.is_inference() else nullcontext():
                    self._put_back(tensor, copy)
            for weight, gradient in self._gradients:
                if gradient is None:
                    weight.grad = None
                elif weight.grad is None or gradient.is_sparse:
                    weight.grad = gradient.to(weight.device, copy=True)
                else:
                    weight.grad.detach().copy_(gradient)  # In place, as it may be a view of DDP's bucket.

    def checksums(self) -> list[object]:
        """Return figures that change when anything does that `restore` would overwrite."""
        figures: list[object] = []
        for weight, _, _ in self._weights:
            gradient = weight.grad
            figures += [weight.requires_grad, None if gradient is None else (id(gradient), version(gradient))]
        for tensor, _ in self._copies.values():  # By value, as BatchNorm's kernels bump no version.
            on_host = tensor.detach().cpu().resolve_conj().contiguous()
            figures.append(zlib.crc32(on_host.flatten().view(torch.uint8).numpy(force=True).data))
        return figures

    def _copy(self, label: Label, tensor: Tensor) -> None:
        if not _is_copyable(tensor):
            self.watch(label, tensor)
        elif id(tensor) not in self._copies:
            with unobserved():  # Our copies are not the user's memory, and must not count against a limit.
                copy = _copy_on_host(tensor) if self._snapshot else tensor.clone()
            self._copies[id(tensor)] = (tensor, copy)
            self._graphs.append((label, tensor, tensor.grad_fn))

    def _put_back(self, tensor: Tensor, copy: Tensor) -> None:
        data = DATA.__get__(tensor)
        if id(tensor) in self._given_other_data or data.shape != copy.shape or data.dtype != copy.dtype:
            DATA.__set__(tensor, copy.to(tensor.device, copy=True))
        else:
            data.copy_(copy)

    def _is_written_through_data(self, tensor: Tensor) -> bool:
        alias = self._data_aliases.get(id(tensor))
        return id(tensor) in self._written_through_data or (alias is not None and version(alias) > 0)


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _copy_on_host(tensor: Tensor) -> Tensor:
    copy = tensor.to("cpu", copy=True)
    UNCOUNTED.update(storages_of(copy))
    return copy


def _is_copyable(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    if has_own_dispatch(tensor) or tensor.is_meta or 0 in tensor.stride():
        return False
    return tensor.untyped_storage().nbytes() >= tensor.nbytes  # FSDP frees the storage under its weights.


def _is_shared_with_numpy(tensor: Tensor) -> bool:
    """Torch forbids resizing a storage once an array uses it."""
    return tensor.is_cpu and _is_copyable(tensor) and not tensor.untyped_storage().resizable()

"""Tensors that outlive their scope are not stored either, when an operation after the block saves them.

They are given a subclass whose `__torch_function__` pushes the hooks for one call, so that nothing stays on
autograd's stack of hooks. They become plain tensors again when backward first needs one of them.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchdebug._torch_private.autograd import NoSubclassOverrides, top_hooks
from torchdebug._torch_private.cuda import is_on_side_stream
from torchdebug._torch_private.operators import is_multi_tensor
from torchdebug._torch_private.sharing import (
    NoDispatch,
    arm_write_detector,
    disarm_write_detector,
    is_unwritten,
    version,
)
from torchdebug.recompute.hooks import may_push, packing
from torchdebug.recompute.policy import Policy
from torchdebug.recompute.recipes import flatten
from torchdebug.recompute.saved import PLAIN_TYPES, Saved, Slot, pack_other, plain_storage, unpack


@dataclass
class _Mark:
    tensor: "weakref.ref[Tensor]"
    slot: Slot
    version: int


_marks: dict[int, _Mark] = {}


class Recomputable(Tensor):
    """The class of a scope's result between the end of the scope and backward."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            with NoSubclassOverrides():
                return func(*args, **(kwargs or {}))
        return _call(func, args, kwargs or {})


PLAIN_TYPES.add(Recomputable)


class Survivors(Policy):
    """Remembers the tensor objects that a scope returns, to mark those that are alive when it ends."""

    def __init__(self) -> None:
        super().__init__()
        # By id, and new tensors take the ids of dead ones. A WeakValueDictionary is several times slower.
        self.tensors: dict[int, weakref.ref[Tensor]] = {}

    def returned(self, result: Any) -> None:
        if type(result) is Tensor:
            self.tensors[id(result)] = weakref.ref(result)
        elif isinstance(result, tuple | list):
            for item in result:
                self.returned(item)

    def mark(self, slots: dict[int, Slot]) -> list[Slot]:
        """Make the surviving tensors `Recomputable`. Return the slots that were overwritten unseen."""
        touched = []
        for tensor in [reference() for reference in self.tensors.values()]:
            if tensor is None:
                continue
            if (slot := slots.get(id(plain_storage(tensor)))) is not None:
                if is_unwritten(tensor):
                    _mark(tensor, slot)
                else:
                    touched.append(slot)
        self.tensors.clear()
        return touched


def _mark(tensor: Tensor, slot: Slot) -> None:
    key = id(tensor)
    _marks[key] = _Mark(weakref.ref(tensor, partial(_marks.pop, key)), slot, version(tensor))
    slot.on_read = unmark_all
    tensor.__class__ = Recomputable


def unmark_all() -> None:
    while _marks:
        _, mark = _marks.popitem()
        if (tensor := mark.tensor()) is not None:
            tensor.__class__ = Tensor


def _call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a torch function with `Recomputable` arguments, so that autograd stores none of them."""
    # As plain tensors they print, pickle and copy as usual, and other subclasses get their turn.
    marked = list(_marked([args, kwargs]))
    for tensor in marked:
        tensor.__class__ = Tensor
    marks = [(tensor, _marks.pop(id(tensor))) for tensor in marked if id(tensor) in _marks]
    below = top_hooks()
    # What enters another scope is stored, or the boundary between the two would vanish.
    is_in_scope = below is not None and below[1] is unpack
    may_drop = may_push() and not (is_in_scope or is_multi_tensor(func) or is_on_side_stream())
    slots: dict[int, Slot] = {}
    for tensor, mark in marks:
        if may_drop and mark.slot.value is not None and version(tensor) == mark.version:
            slots[id(tensor.untyped_storage())] = mark.slot
        elif mark.slot.value is not None:
            mark.slot.pin(tensor.untyped_storage())
    if not marked:  # It came inside an object that we do not look into.
        with NoSubclassOverrides():
            return func(*args, **kwargs)
    if not slots or getattr(func, "__name__", "") in ("backward", "grad"):
        return func(*args, **kwargs)
    return _call_dropping(partial(func, *args, **kwargs), marked, slots)


def _call_dropping(call: Callable[[], Any], marked: list[Tensor], slots: dict[int, Slot]) -> Any:
    below = top_hooks()
    watched = [(each, each.untyped_storage()) for each in marked if id(each.untyped_storage()) in slots]

    def pack(tensor: Tensor) -> Any:
        slot = slots.get(id(plain_storage(tensor)))
        if slot is None or slot.value is None:
            return pack_other(tensor, below)
        slot.is_saved = True
        return Saved(tensor, slot)

    with NoDispatch(), torch.no_grad():
        for tensor, _ in watched:
            arm_write_detector(tensor)
    try:
        with packing(pack):
            result = call()
    finally:
        for tensor, storage in watched:
            if not is_unwritten(tensor):
                slots[id(storage)].pin(storage)
        for _, storage in watched:
            disarm_write_detector(storage)
    for tensor in (*marked, *flatten(result)):
        slot = slots.get(id(plain_storage(tensor))) if type(tensor) is Tensor else None
        if slot is not None and slot.value is not None:
            _mark(tensor, slot)
    return result


def _marked(value: object) -> Iterable[Tensor]:
    if type(value) is Recomputable:
        yield value
    elif isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _marked(item)

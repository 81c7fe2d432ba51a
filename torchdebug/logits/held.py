"""Logits that are read later than plain torch would read them, and so must not change meanwhile.

A write between the loss and backward is preceded by a copy. One after backward makes reading an unread
`.float()` an error. Writes through NumPy or a raw pointer are not seen, nor is one through `.data` after
backward, and what is read then has the new values.
"""

from typing import Any
from weakref import WeakSet

from torch import Tensor

from torchdebug._torch_private.compiler import never_compiled
from torchdebug._torch_private.dispatch import (
    OperationMode,
    note_failure,
    put_at_bottom,
    restore_versions,
    take_out,
)
from torchdebug._torch_private.operators import operator_for, written_by
from torchdebug._torch_private.sharing import version

_OVERWRITTEN = (
    "The logits were modified in place after .float() or cross_entropy had been called on them, and "
    "torchdebug had kept no copy. Change a clone of them, or turn checkpointing off (--checkpoint off)."
)


class Held:
    """A contiguous, detached tensor. `WriteGuard` copies it before a write; any other write is refused."""

    def __init__(self, tensor: Tensor) -> None:
        self.replace(tensor)

    def replace(self, tensor: Tensor) -> None:
        self.tensor, self._version = tensor, version(tensor)
        self.is_guarded = False

    def read(self) -> Tensor:
        if version(self.tensor) != self._version:
            raise RuntimeError(_OVERWRITTEN)
        return self.tensor


class WriteGuard(OperationMode):
    """Sees the few operators between a loss and its backward, and copies the logits that one would write."""

    def __init__(self) -> None:
        super().__init__()
        self._held: WeakSet[Held] = WeakSet()
        self._is_active = False

    def protect(self, held: Held) -> Held:
        self._held.add(held)
        held.is_guarded = True
        if not self._is_active:
            self._is_active = True
            put_at_bottom(self)
        return held

    def stop(self) -> None:
        if self._is_active:
            self._is_active = False
            take_out(self)

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = operator_for(func), kwargs or {}
        try:
            for tensor in written_by(operator, args, kwargs) if operator.written else ():
                self._copy_what_lies_in(tensor)
            result = operator.function(*args, **kwargs)
        except RuntimeError as error:
            note_failure(error)
            raise
        if operator.forgets_versions:
            restore_versions(args[0])
        return result

    def _copy_what_lies_in(self, tensor: Tensor) -> None:
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:  # Sparse, or inside a torch.func transform.
            return
        for held in list(self._held):
            if held.is_guarded and held.tensor.untyped_storage() is storage:
                held.replace(held.read().clone())

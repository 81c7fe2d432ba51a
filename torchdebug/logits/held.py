"""Logits that are read later than plain torch would read them, and so must not change meanwhile.

Until backward, a write or a hand-over to NumPy is preceded by a copy. After it, logits that are still needed
get memory of their own. A write through a raw pointer is not seen.
"""

from weakref import WeakSet

from torch import Tensor, UntypedStorage

from torchdebug._torch_private.dispatch import WriteMode, without_other_modes
from torchdebug._torch_private.losses import is_sole_owner
from torchdebug._torch_private.operators import Operator
from torchdebug._torch_private.sharing import version

_OVERWRITTEN = (
    "The logits were modified in place after .float() or cross_entropy had been called on them, and "
    "torchdebug had kept no copy. Change a clone of them, or turn checkpointing off (--checkpoint off)."
)


class Held:
    """A contiguous, detached tensor. `WriteGuard` copies it before a write, or else `read` raises."""

    def __init__(self, tensor: Tensor) -> None:
        self.replace(tensor)

    def replace(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._version = version(tensor)
        self.is_guarded = False

    def read(self) -> Tensor:
        if version(self.tensor) != self._version:
            raise RuntimeError(_OVERWRITTEN)
        return self.tensor


class WriteGuard(WriteMode):
    """Sees the few operators between a loss and its backward, and copies the logits that one would write."""

    def __init__(self) -> None:
        super().__init__()
        self._held: WeakSet[Held] = WeakSet()

    def protect(self, held: Held) -> Held:
        self._held.add(held)
        held.is_guarded = True
        self.start()
        return held

    def unshare(self) -> None:
        """Copy the logits that are still needed and that the user's own tensors could write."""
        for held in list(self._held):
            if held.is_guarded and not is_sole_owner(held.tensor):
                with without_other_modes():
                    held.replace(held.read().clone())

    def before_write(self, storage: UntypedStorage, tensor: Tensor, operator: Operator) -> None:
        self.copy_what_lies_in(storage)

    def copy_what_lies_in(self, storage: UntypedStorage) -> None:
        for held in list(self._held):
            if held.is_guarded and held.tensor.untyped_storage() is storage:
                held.replace(held.read().clone())

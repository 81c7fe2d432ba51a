"""Inputs that change between a scope's end and backward, which plain autograd allows unless it saved them."""

import weakref

from torch import Tensor, UntypedStorage

from torchdebug._torch_private.operators import Operator
from torchdebug._torch_private.writes import WriteMode
from torchdebug._util.sizes import KIB
from torchdebug.recompute.kept import Input, protect
from torchdebug.recompute.recipes import materialise
from torchdebug.recompute.saved import Slot, lies_in_parameter

SMALL_INPUT = 64 * KIB


class ClosedScope:
    """Makes a scope independent of an input, in no more memory than plain autograd would take.

    It copies inputs while the copies are smaller than what the scope spared. Past that, it computes and
    stores everything that autograd saved, and so needs no input any more.
    """

    def __init__(self, saved: list[weakref.ref[Slot]], spared: int) -> None:
        self._saved = saved
        self._allowance = max(SMALL_INPUT, spared)
        self.copied = 0
        self.is_stored = False

    def detach_from(self, held: Input) -> None:
        if self.is_stored:
            return
        if self.copied + held.nbytes <= self._allowance:
            self.copied += held.nbytes
            held.copy()
            return
        for reference in self._saved:
            slot = reference()
            if slot is not None and slot.value is not None:
                materialise(slot.value)
        self.is_stored = True


class InputGuard(WriteMode):
    """In a run, sees a write to a weight, or to any other input that a scope has not copied."""

    def before_write(self, storage: UntypedStorage, tensor: Tensor, operator: Operator) -> None:
        # A write through `.data` or by a fused optimizer bumps no version, so autograd lets it pass.
        is_refused_if_saved = lies_in_parameter(tensor) and not operator.name.startswith("_fused")
        protect(storage, unless_saved=is_refused_if_saved)

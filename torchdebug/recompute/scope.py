"""Opens and closes checkpoint scopes, and copes with inputs that are overwritten before backward."""

import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor, UntypedStorage

from torchdebug._torch_private.dispatch import WriteMode
from torchdebug._torch_private.operators import Operator
from torchdebug._torch_private.sharing import disarm_write_detector, is_in_use
from torchdebug.recompute.hooks import may_push, packing, why_unavailable
from torchdebug.recompute.kept import SMALL_INPUT, Input, protect
from torchdebug.recompute.policy import Policy
from torchdebug.recompute.recipes import materialise
from torchdebug.recompute.recorder import Recorder
from torchdebug.recompute.saved import Slot, lies_in_parameter
from torchdebug.recompute.sources import SourceTable
from torchdebug.recompute.survivors import Survivors

# Outside a run nothing guards the inputs that need gradients. Their copies may take this share of the saving.
_COPIES_SHARE = 1 / 16


class _Open(threading.local):
    is_open = False


_thread = _Open()


def gradient_checkpoint_scope() -> AbstractContextManager[None]:
    """Tensors made inside the block are not stored for backward, but recomputed, bit for bit.

        with torchdebug.gradient_checkpoint_scope():
            x = a + b
        y = x * c  # x is not stored, though it is used after the block.

    A long block cuts itself into segments, so one scope around a whole forward pass is enough. Random
    numbers, batch-norm statistics and in-place writes behave as without it. A scope inside another scope,
    inside `torch.utils.checkpoint` or inside a `torch.func` transform does nothing.

    Outside a run, backward raises `RuntimeError` if a weight, or a large tensor that needs a gradient, has
    been overwritten since the block read it.
    """
    if reason := why_unavailable():
        warnings.warn(reason, stacklevel=2)
    return open_scope(Survivors())


@contextmanager
def open_scope(policy: Policy) -> Iterator[None]:
    """Record the block. Results that are still in use after it are stored, except under `Survivors`."""
    if _thread.is_open or not may_push():
        yield
        return
    recorder = Recorder(policy)
    try:
        _thread.is_open = True
        with packing(recorder.pack), recorder:
            yield
    finally:
        _thread.is_open = False
        outputs = _settle_results(recorder)
    policy.closed(outputs, _settle_inputs(recorder.sources))


def _settle_results(recorder: Recorder) -> int:
    """Store the results that outlive the scope, as its policy requires. Return their bytes."""
    survivors = recorder.policy if isinstance(recorder.policy, Survivors) else None
    overwritten = survivors.mark(recorder.sources.slots) if survivors else []
    outputs = 0
    for slot, storage in recorder.sources.live_slots():
        disarm_write_detector(storage)
        if is_in_use(storage):
            outputs += slot.nbytes
            if survivors is None or slot in overwritten:
                recorder.sources.release(slot, storage)
    # The graph keeps the recorder alive through its hook, and the recorder must not keep results alive.
    recorder.sources.slots.clear()
    recorder.sources.segmenter.cut()
    return outputs


def _settle_inputs(sources: SourceTable) -> int:
    """Let go of the inputs that may change before backward. Returns the bytes that the scope has spared."""
    spared = max(0, sources.segmenter.spared)
    scope = ClosedScope(sources.saved_slots, spared)
    changeable = []
    for (key, _), reference in sources.inputs.items():
        held = reference()
        if held is not None and not held.is_copy:
            held.is_saved = key in sources.saved_inputs
            held.detach = scope.detach_from
            if not held.is_parameter and sources.may_change(held.storage) and is_in_use(held.storage):
                changeable.append(held)
    for held in sorted(changeable, key=lambda held: held.nbytes):
        if held.is_data or scope.copied + held.nbytes <= max(SMALL_INPUT, spared * _COPIES_SHARE):
            scope.detach_from(held)
    return 0 if scope.is_stored else spared


class ClosedScope:
    """Lets a scope's inputs be overwritten after it has ended, in no more memory than plain autograd takes.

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
    """In a run, calls `protect` before a write to a weight or any other input that a scope still needs."""

    def before_write(self, storage: UntypedStorage, tensor: Tensor, operator: Operator) -> None:
        # A write through `.data` or by a fused optimizer bumps no version, so autograd lets it pass.
        is_refused_if_saved = lies_in_parameter(tensor) and not operator.name.startswith("_fused")
        protect(storage, unless_saved=is_refused_if_saved)

"""Opening and closing checkpoint scopes."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torchdebug._torch_private.sharing import disarm_write_detector, is_in_use
from torchdebug.recompute.changes import SMALL_INPUT, ClosedScope
from torchdebug.recompute.hooks import may_push, packing, why_unavailable
from torchdebug.recompute.policy import Policy
from torchdebug.recompute.recorder import Recorder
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
    """What outlives the block is stored if it is saved, unless the policy is `Survivors`."""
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
    """Returns the bytes of the results that are still in use."""
    lets_go = isinstance(recorder.policy, Survivors)
    touched = recorder.policy.mark(recorder.sources.slots) if isinstance(recorder.policy, Survivors) else []
    outputs = 0
    for slot, storage in recorder.sources.live_slots():
        disarm_write_detector(storage)
        if is_in_use(storage):
            outputs += slot.nbytes
            if not lets_go or slot in touched:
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
        if (held := reference()) is not None and not held.is_copy:
            held.is_saved = key in sources.saved_inputs
            held.detach = scope.detach_from
            if not held.is_parameter and sources.may_change(held.storage) and is_in_use(held.storage):
                changeable.append(held)
    for held in sorted(changeable, key=lambda held: held.nbytes):
        if held.is_data or scope.copied + held.nbytes <= max(SMALL_INPUT, spared * _COPIES_SHARE):
            scope.detach_from(held)
    return 0 if scope.is_stored else spared

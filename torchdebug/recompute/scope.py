"""Opening and closing checkpoint scopes."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torchdebug._sizes import KIB
from torchdebug._torch_private.sharing import disarm_write_detector, is_in_use
from torchdebug.recompute.hooks import may_push, packing, why_unavailable
from torchdebug.recompute.policy import Policy
from torchdebug.recompute.recorder import Recorder
from torchdebug.recompute.survivors import Survivors

# Copies of inputs may take this much, or this share of what the scope dropped if that is more.
_COPIES_AT_LEAST = 64 * KIB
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

    Backward raises `RuntimeError` if a tensor that the block read has been overwritten since.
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
    _settle_inputs(recorder)
    policy.closed(outputs, max(0, recorder.sources.segmenter.spared))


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


def _settle_inputs(recorder: Recorder) -> None:
    """Plain autograd lets a tensor that it did not save change before backward, so copy the cheap ones."""
    changeable = []
    for (key, _), reference in recorder.sources.inputs.items():
        if (held := reference()) is not None and not held.is_copy:
            held.is_saved = key in recorder.saved_storages
            if not held.is_saved and not held.is_parameter and is_in_use(held.storage):
                changeable.append(held)
    allowance = max(_COPIES_AT_LEAST, recorder.sources.segmenter.spared * _COPIES_SHARE)
    for held in sorted(changeable, key=lambda held: held.span[1] - held.span[0]):
        allowance -= held.span[1] - held.span[0]
        if allowance < 0:
            break
        held.copy()

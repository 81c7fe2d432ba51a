"""Allocation history for PyTorch's own memory viewer. The functions return a sentence for the user."""

import os
import pickle

import torch

from torchdebug._torch_private.cuda import record_history, snapshot
from torchdebug._util.exceptions import OptionError
from torchdebug._util.text import counted

_MOST_EVENTS = 100_000
_NO_CUDA = "CUDA is not available, and PyTorch keeps allocation history only for CUDA: nothing was {}."


def start_recording() -> str:
    if not torch.cuda.is_available():
        return _NO_CUDA.format("recorded")
    _require_native_backend()
    record_history(stacks="python", max_entries=_MOST_EVENTS)
    return (
        f"Recording the last {_MOST_EVENTS:,} CUDA allocation events. "
        "Run your code, then %memory --dump snapshot.pickle"
    )


def stop_recording() -> None:
    if torch.cuda.is_initialized():
        record_history(enabled=None)


def dump(path: str) -> str:
    if not torch.cuda.is_available():
        return _NO_CUDA.format("written")
    _require_native_backend()
    if not torch.cuda.is_initialized():
        return "CUDA has not been used yet, so nothing was written. Start with %memory --record."
    taken = snapshot()
    path = os.path.expanduser(path)
    try:
        with open(path, "wb") as file:
            pickle.dump(taken, file)
    except OSError as error:
        raise OptionError(
            f"cannot write {path}: {error.strerror}; give a file in an existing folder"
        ) from None
    events = sum(map(len, taken["device_traces"]))
    history = counted(events, "event") if events else "no events: only those after %memory --record count"
    return f"Wrote {path} with {history}. Open it at https://pytorch.org/memory_viz"


def _require_native_backend() -> None:
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise OptionError(f"backend:{backend} keeps no allocation history; restart with backend:native")

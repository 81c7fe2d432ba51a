"""Pushes and pops a checkpoint scope's saved-tensor hooks."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from torchdebug._torch_private import unavailable
from torchdebug._torch_private.autograd import (
    Hooks,
    around_hook_ban,
    hooks_allowed,
    pop_hooks,
    push_hooks,
    top_hooks,
)
from torchdebug._torch_private.dispatch import WATCHING
from torchdebug._torch_private.sharing import CHECKPOINTING
from torchdebug._torch_private.transforms import is_observed
from torchdebug.recompute.saved import unpack


class _Lifted(threading.local):
    def __init__(self) -> None:
        self.hooks: list[Hooks] = []


_lifted = _Lifted()
_patching = threading.Lock()
_open_blocks: set[object] = set()
"""The `pack` of each block of `packing` that is running, on any thread. They share one patch."""
_undo_patch = ExitStack()


def why_unavailable() -> str | None:
    return unavailable(CHECKPOINTING) or unavailable(WATCHING)


def may_push() -> bool:
    """Return False under a tracer or transform, and in `torch.utils.checkpoint`, which counts its tensors."""
    if why_unavailable() or not hooks_allowed() or is_observed():
        return False
    below = top_hooks()
    return below is None or getattr(below[0], "__module__", None) != "torch.utils.checkpoint"


@contextmanager
def packing(pack: Callable[[Tensor], Any]) -> Iterator[None]:
    """Send saved tensors to `pack`, except inside `torch.func` transforms, which refuse hooks."""
    try:
        with _patching:
            if not _open_blocks:
                _undo_patch.enter_context(around_hook_ban(_lift, _put_back))
            _open_blocks.add(pack)
        push_hooks(pack, unpack)
        yield
    finally:
        top = top_hooks()
        if top is not None and top[0] == pack:  # An interrupt can land before the push.
            pop_hooks()
        with _patching:
            _open_blocks.discard(pack)
            if not _open_blocks:
                _undo_patch.close()


@contextmanager
def without_packing() -> Iterator[None]:
    """Inside the block, autograd saves tensors as it does outside a scope."""
    if why_unavailable():
        yield
        return
    try:
        _lift()
        yield
    finally:
        _put_back()


def _lift() -> None:
    while (top := top_hooks()) is not None and top[1] is unpack:
        _lifted.hooks.append(top)
        pop_hooks()


def _put_back() -> None:
    while _lifted.hooks:
        push_hooks(*_lifted.hooks.pop())

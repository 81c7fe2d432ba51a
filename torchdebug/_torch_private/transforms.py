"""Stepping aside while anything else traces or transforms torch's operators.

Note [Stepping aside]

While `is_transformed` holds, a call of a module is no training, and whatever we ran or read would end up in
someone else's graph. So the run's hooks publish no events, no checkpoint scope opens, and no loss goes by
chunks. Of the dispatch modes that were already active, `OperationMode` passes each operator straight on
above a tracing mode, and `aside_from_tracing` takes them out for `torch.jit.trace`.

A user's own dispatch mode only watches, so the run goes on counting steps. But it must see the operators of
plain torch: nothing is recomputed for a forward that `is_observed`, and `privately` hides what is recomputed
for an earlier one.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import torch
from torch.autograd import forward_ad

from torchdebug._torch_private import patches, private, unavailable
from torchdebug._torch_private.dispatch import (
    WATCHING,
    has_other_modes,
    has_tracing_mode,
    parse_key,
    without_other_modes,
    without_our_modes,
)

_included_keys = private("torch._C:_dispatch_tls_local_include_set", WATCHING)
_KeySet = private("torch._C:DispatchKeySet", WATCHING)
_ExcludeKeys = private("torch._C:_ExcludeDispatchKeyGuard", WATCHING)
_fx = private("torch.fx._symbolic_trace:", WATCHING)
private("torch.fx._symbolic_trace:CURRENT_PATCHER", WATCHING)
private("torch.autograd.forward_ad:_current_level", WATCHING)

_KEY_NAMES = (
    "Tracer",  # torch.jit.trace
    "FuncTorchDynamicLayerFrontMode",  # torch.func
    "FuncTorchDynamicLayerBackMode",
    "VmapMode",  # is_grads_batched
    "Functionalize",
    "PreDispatch",  # torch.export
)
if not unavailable(WATCHING):
    _KEYS = reduce(operator.or_, (_KeySet(parse_key(name)) for name in _KEY_NAMES))
    _KEY_BITS = _KEYS.raw_repr()


def is_transformed() -> bool:
    """Return whether a tracer, an exporter, a `torch.func` transform or forward-mode AD is at work."""
    if torch.compiler.is_compiling():
        return True
    if unavailable(WATCHING):
        return bool(torch.jit.is_tracing())
    if _included_keys().raw_repr() & _KEY_BITS:
        return True
    return is_in_dual_level() or _fx.CURRENT_PATCHER is not None or has_tracing_mode()


def is_observed() -> bool:
    """Return whether operators are transformed, or seen by a dispatch mode that is not ours."""
    return is_transformed() or has_other_modes()


def is_replay_observed() -> bool:
    """Like `is_observed`, but only for what an operator on plain tensors would meet, and quicker."""
    return bool(_included_keys().raw_repr() & _KEY_BITS) or has_other_modes()


def is_in_dual_level() -> bool:
    """Return whether forward-mode AD is in use. A dispatch mode can see this, unlike other transforms."""
    return bool(forward_ad._current_level >= 0)


@contextmanager
def privately() -> Iterator[None]:
    """Run the block's operators on ordinary tensors, unseen by any transform and by other people's modes."""
    with without_other_modes(), _ExcludeKeys(_KEYS):
        yield


@contextmanager
def aside_from_tracing() -> Iterator[None]:
    """Under any dispatch mode, `torch.jit.trace` misses convolutions and makes constants of their results."""

    def trace(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with without_our_modes():
            return original(*args, **kwargs)

    with ExitStack() as stack:
        for tracer in patches.JIT_TRACERS:
            if tracer.current() is not None:  # Newer versions of torch may come without TorchScript.
                stack.enter_context(tracer.wrapped(trace))
        yield

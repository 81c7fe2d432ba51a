"""Seeing each collective, reaching the other ranks without one, and resetting DistributedDataParallel."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchdebug._torch_private import goes_without, patches, private, private_fields, unavailable
from torchdebug._torch_private.compiler import never_compiled

RETRYING_TOGETHER = "Retrying under torch.distributed"

COLLECTIVES = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "barrier", "monitored_barrier_"),
    *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("gather_", "gather_into_tensor_", "scatter_", "alltoall_", "alltoall_base_"),
)
POINT_TO_POINT = ("send", "recv_", "recv_any_source_")

_SHARDED = {"FSDPModule", "FullyShardedDataParallel"}
_DEFAULT_TIMEOUT = timedelta(minutes=30)

_keys_below = private("torch._C:_dispatch_keyset_full_after", RETRYING_TOGETHER)
_BACKEND_SELECT = private("torch._C:DispatchKey.BackendSelect", RETRYING_TOGETHER)
private("torch.library:Library._destroy", RETRYING_TOGETHER)
private("torch.distributed:ProcessGroupGloo", RETRYING_TOGETHER)
private("torch.distributed:ProcessGroup.unbox", RETRYING_TOGETHER)
private("torch.distributed:ProcessGroup._get_backend", RETRYING_TOGETHER)
private("torch.distributed:ProcessGroup._device_types", RETRYING_TOGETHER)
private("torch.distributed:Reducer._reset_state", RETRYING_TOGETHER)
private("torch.distributed:Reducer._rebuild_buckets", RETRYING_TOGETHER)

Before = Callable[[str, bool, Any], None]
"""Is given the operation's name, whether all ranks take part, and its first argument."""
# How gloo and NCCL word a rank's exit to the others.
LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")

_MEETING = "Agreeing between ranks on a failure or a debug shell"
_COUNTING = "Counting collectives"

_get_default_store = private("torch.distributed.distributed_c10d:_get_default_store", _MEETING)


def watching_collectives(before: Before, launched: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Call `before` and `launched` around every collective: the reducer's, FSDP's and the user's own.

    `launched` is given the `Work`, or None where there is none, as for NCCL with `async_op=False`.
    """
    return patches.COLLECTIVES.applied(partial(_registered_kernels, before, launched))


@contextmanager
def _registered_kernels(before: Before, launched: Callable[[Any], None]) -> Iterator[None]:
    library = torch.library.Library("c10d", "IMPL")
    try:
        for name in (*COLLECTIVES, *POINT_TO_POINT):
            if hasattr(torch.ops.c10d, name):
                kernel = partial(_kernel, name, before, launched)
                library.impl(name, kernel, "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()


@never_compiled
def _kernel(
    name: str, before: Before, launched: Callable[[Any], None], keys: Any, *args: Any, **kwargs: Any
) -> Any:
    group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
    before(name, name in COLLECTIVES and group.size() == dist.get_world_size(), args[0])
    result = getattr(torch.ops.c10d, name).default.redispatch(
        keys & _keys_below(_BACKEND_SELECT), *args, **kwargs
    )
    work = result[-1] if isinstance(result, tuple) else result
    launched(dist.Work.unbox(work) if isinstance(work, torch.ScriptObject) else None)
    return result


def group_timeout() -> timedelta:
    """How long the user's own collectives wait."""
    world: Any = dist.group.WORLD
    with suppress(AttributeError, RuntimeError, IndexError):  # Not every backend has options.
        timeout: timedelta = world._get_backend(world._device_types[0]).options._timeout
        return timeout
    return _DEFAULT_TIMEOUT


def is_sharded(model: nn.Module) -> bool:
    kinds = {type(each) for each in model.modules()}
    return any(base.__name__ in _SHARDED for kind in kinds for base in kind.__mro__)


def why_not_rewindable(model: DistributedDataParallel) -> str | None:
    private_fields(model, RETRYING_TOGETHER, "_has_rebuilt_buckets", "_join_config", "_comm_hooks")
    return unavailable(RETRYING_TOGETHER)


def settle_buckets(model: DistributedDataParallel) -> None:
    """Do now what the next forward would. A reset would drop the pending rebuild, and so change the bits."""
    if model.reducer._rebuild_buckets():
        model._has_rebuilt_buckets = True


def has_final_buckets(model: DistributedDataParallel) -> bool:
    return bool(getattr(model, "_has_rebuilt_buckets", False))


def reset_reducer(model: DistributedDataParallel) -> None:
    model.reducer._reset_state()


def allows_uneven_inputs(model: DistributedDataParallel) -> bool:
    """True from the first `model.join()` on."""
    return bool(getattr(getattr(model, "_join_config", None), "enable", False))


def has_stateful_hook(model: DistributedDataParallel) -> bool:
    states = (state for _, state in getattr(model, "_comm_hooks", ()))
    return any(state is not None and not isinstance(state, dist.ProcessGroup) for state in states)


def default_store() -> Any:
    """The store through which the ranks met, or None if this torch does not give it out."""
    return None if goes_without(_MEETING, "Each rank is on its own.") else _get_default_store()


def collectives_so_far() -> int:
    """The same on all ranks at the same point of a program; 0 where the backend does not count."""
    count = private("torch.distributed:ProcessGroup._get_sequence_number_for_group", _COUNTING)
    if dist.group.WORLD is None or goes_without(_COUNTING, "Ranks may not agree on a debug shell."):
        return 0
    try:
        return int(count(dist.group.WORLD))
    except RuntimeError:
        return 0

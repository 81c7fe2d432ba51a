"""What the ranks of the default process group can learn about each other without a collective."""

from typing import Any

import torch.distributed as dist

from torchdebug._torch_private import goes_without, private

# How gloo and NCCL word a rank's exit to the others.
LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")

_MEETING = "Agreeing between ranks on a failure or a debug shell"
_COUNTING = "Counting collectives"

_get_default_store = private("torch.distributed.distributed_c10d:_get_default_store", _MEETING)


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

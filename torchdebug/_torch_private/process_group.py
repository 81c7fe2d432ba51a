"""What the ranks of the default process group can learn about each other without a collective."""

import warnings
from typing import Any

import torch.distributed as dist

from torchdebug._torch_private import private, unavailable

# How gloo and NCCL word a rank's exit to the others.
LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")

_MEETING = "Agreeing between ranks on a failure or a debug shell"

_get_default_store = private("torch.distributed.distributed_c10d:_get_default_store", _MEETING)


def default_store() -> Any:
    """The store through which the ranks met, or None if this torch does not give it out."""
    if reason := unavailable(_MEETING):
        warnings.warn(reason, stacklevel=2)
        return None
    return _get_default_store()


def collectives_so_far() -> int:
    """The same on all ranks at the same point of a program; 0 where the backend does not count."""
    try:
        return int(dist.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    except (AttributeError, RuntimeError):
        return 0

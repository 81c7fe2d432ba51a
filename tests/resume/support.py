import gc

import pytest
import torch

from torchdebug._sizes import MIB
from torchdebug.memory.meter import CpuMeter

moves = pytest.mark.skipif(
    not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="this torch cannot move a storage"
)


def limit(megabytes):
    """Return a limit for the CPU that leaves this much room."""
    gc.collect()
    return CpuMeter().read().allocated + int(megabytes * MIB)

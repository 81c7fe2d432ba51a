import gc

from torchdebug._util.sizes import MIB
from torchdebug.memory.meter import CpuMeter


def limit(megabytes):
    """Return a limit for the CPU that leaves this much room."""
    gc.collect()
    return CpuMeter().read().allocated + int(megabytes * MIB)

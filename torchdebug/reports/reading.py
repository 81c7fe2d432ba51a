"""One look at a device's memory."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    allocated: int
    """Bytes in live tensors."""
    reserved: int
    """Bytes taken from the device, cache included. On the CPU, the resident size of the process."""
    peak: int
    """The most that was allocated since the peak was last reset."""

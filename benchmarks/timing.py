"""Timing, and judging a figure against its target."""

import ctypes
import platform
import time
from collections.abc import Callable


def keep_freed_memory() -> None:
    """Have glibc cache like a GPU's allocator. Its page faults otherwise move a step's time by a tenth."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arenas = -1, -3, -8
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_threshold, 2**25), (arenas, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def seconds(function: Callable[[], object]) -> float:
    """Of this process's CPU time. The benchmarks run on one thread."""
    started = time.process_time()
    function()
    return time.process_time() - started


def verdict(what: str, measured: float, target: float, unit: str = "x") -> None:
    outcome = "met" if measured <= target else "MISSED"
    print(f"  {what}: {measured:.2f}{unit} (target {target:g}{unit}: {outcome})")

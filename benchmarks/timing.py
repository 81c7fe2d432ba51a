"""Timing, and judging a figure against its target."""

import time
from collections.abc import Callable


def seconds(function: Callable[[], object]) -> float:
    """Of this process's CPU time. The benchmarks run on one thread."""
    started = time.process_time()
    function()
    return time.process_time() - started


def verdict(what: str, measured: float, target: float, unit: str = "x") -> None:
    outcome = "met" if measured <= target else "MISSED"
    print(f"  {what}: {measured:.2f}{unit} (target {target:g}{unit}: {outcome})")

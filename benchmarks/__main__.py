"""Runs every benchmark, each in a process of its own: `python -m benchmarks`."""

import subprocess
import sys

for name in ("checkpointing", "overhead", "distributed", "explain", "namespace", "memory_report"):
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)

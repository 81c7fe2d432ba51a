"""Runs every benchmark, each in a process of its own: `python -m benchmarks`."""

import os
import subprocess
import sys

for name in ("checkpointing", "overhead", "distributed", "explain", "namespace", "memory_report"):
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
simulated = ["tests/cudasim/run", "--memory", "24GiB", sys.executable, "-m", "benchmarks.real_sizes"]
subprocess.run(
    [*simulated, "gpt2", "bert", "llama", "llama-8"], env=os.environ | {"CUDASIM_SKIP_BULK": "1"}, check=True
)

"""Runs every benchmark, each in a process of its own: `python -m benchmarks`."""

import os
import subprocess
import sys

for name in ("checkpointing", "overhead", "distributed", "explain", "diff", "namespace", "memory_report"):
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
for memory, *words in (
    ("80GiB", "benchmarks.real_sizes", "gpt2", "bert", "llama", "llama-8"),
    ("10GiB", "benchmarks.batch_finder"),
):
    simulated = ["tests/cudasim/run", "--memory", memory, sys.executable, "-m", *words]
    subprocess.run(simulated, env=os.environ | {"CUDASIM_SKIP_BULK": "1"}, check=True)

"""Runs each test marked `cuda` in a fresh process on a GPU: a real one if there is one, else simulated.

The simulator must be preloaded when a process starts, and importing torch is slow. So one server for each
number of cards imports torch once, and forks for each test before CUDA is touched.
"""

import ctypes
import functools
import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from torchdebug._util.sizes import parse_size

ROOT = Path(__file__).parent.parent
INSIDE = "TORCHDEBUG_TEST_CARD"
PRELOADED = ("torch._dynamo", "hypothesis", "nbclient", "matplotlib.figure", "torchdebug.notebook.training")


def card(memory="2GiB", devices=2, simulated=False):
    """`simulated` is for tests that inject faults or count on the card's exact size."""
    is_real = not simulated and torch.cuda.device_count() >= 1 and hasattr(os, "fork")
    return memory, devices, is_real


@functools.cache
def server(devices, is_real):
    """The running server, or the reason why there is none."""
    if not is_real and sys.platform != "linux":
        return "there is no GPU, and the simulated one needs Linux"
    simulator = [sys.executable, ROOT / "tests/cudasim/run", "--devices", str(devices)]
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [*([] if is_real else simulator), sys.executable, "-m", "tests.gpu"],
            cwd=ROOT,
            env={**os.environ, INSIDE: "real" if is_real else "simulated"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )
        if process.stdout.readline():
            return process
        errors.seek(0)
        reason = errors.read().strip()
    assert reason.startswith("cudasim:") and "build failed" not in reason, reason
    return f"there is no GPU, and {reason}"


def forward(item, marker):
    memory, devices, is_real = card(**marker.kwargs)
    process = server(devices, is_real)
    if isinstance(process, str):
        pytest.skip(process)
    print(json.dumps([item.nodeid, memory]), file=process.stdin, flush=True)
    status, output = json.loads(process.stdout.readline())
    if status:
        pytest.fail(output, pytrace=False)
    if "1 skipped" in output:
        pytest.skip(output)


def size_cards(memory):
    if os.environ[INSIDE] == "real":
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, parse_size(memory).of(total) / total))
        return
    size = parse_size(memory).of(0)
    os.environ["CUDASIM_MEMORY"] = str(size)  # For the processes that the test starts.
    ctypes.CDLL(None).cudasim_set_capacity(ctypes.c_size_t(size))


def run_forked(nodeid, memory):
    with tempfile.TemporaryFile("w+") as output:
        if (child := os.fork()) == 0:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            size_cards(memory)
            status = pytest.main([nodeid, "-q", "-rs", "-m", "cuda", "--tb=short", "-p", "no:cacheprovider"])
            sys.stdout.flush()
            os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        return status, f"{output.read()}\nexit status {status}"


if __name__ == "__main__":
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()

    print("ready", flush=True)
    for line in sys.stdin:
        print(json.dumps(run_forked(*json.loads(line))), flush=True)

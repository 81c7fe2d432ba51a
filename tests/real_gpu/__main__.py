"""Runs the cases and writes the result file."""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import time
import traceback
from pathlib import Path

from tests.real_gpu import cases
from tests.real_gpu.machine import IS_SIMULATED, Skipped, on_simulator

SECONDS_IN_ALL, SECONDS_A_CASE = 460, 120
DRY_RUN = "There is no GPU: this is a dry run on the simulated card, and no values or times are compared."
ENVIRONMENT = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def has_gpu():
    """Asked in another process, since one that has touched CUDA cannot fork."""
    probe = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def find_cases():
    for file in pkgutil.iter_modules(cases.__path__):
        module = importlib.import_module(f"{cases.__name__}.{file.name}")
        for name, function in vars(module).items():
            if name.startswith("check_"):
                yield f"{file.name}.{name.removeprefix('check_')}", function


def report_to(pipe, function):
    try:
        pipe.send({"outcome": "passed", "figures": function() or {}})
    except Skipped as reason:
        pipe.send({"outcome": "skipped", "reason": str(reason)})
    except Exception:
        pipe.send({"outcome": "failed", "reason": traceback.format_exc()})


def run_forked(function, seconds):
    if seconds <= 0:
        return {"outcome": "failed", "reason": "no time was left to run it"}
    context, started = multiprocessing.get_context("fork"), time.monotonic()
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=report_to, args=(sender, function))
    process.start()
    sender.close()
    try:
        timed_out = {"outcome": "failed", "reason": f"it did not end within {seconds:.0f} s"}
        result = receiver.recv() if receiver.poll(seconds) else timed_out
    except EOFError:
        process.join(5)
        result = {"outcome": "failed", "reason": f"its process ended with status {process.exitcode}"}
    process.kill()
    process.join()
    return result | {"seconds": round(time.monotonic() - started, 1)}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.real_gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/test-gpu.json"), help="the result file")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    options = parser.parse_args()
    if not IS_SIMULATED and not has_gpu():
        os.execv(sys.executable, on_simulator("-m", "tests.real_gpu", *sys.argv[1:]))
    deadline = time.monotonic() + SECONDS_IN_ALL
    os.environ.update(ENVIRONMENT)
    chosen = {name: function for name, function in find_cases() if options.only in name}
    if not chosen:
        parser.error(f"no case has {options.only!r} in its name")
    if IS_SIMULATED:
        print(DRY_RUN, flush=True)
    gc.freeze()  # Or each collection in a case would walk all of torch and transformers.
    results = {}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for name, function in chosen.items():
        result = results[name] = run_forked(function, min(SECONDS_A_CASE, deadline - time.monotonic()))
        print(f"{result['outcome']:8}{name}", result.get("reason", ""), flush=True)
        # After each case, so that a run which is cut off leaves what it has.
        summary = {"values_compared": not IS_SIMULATED, "cases_planned": len(chosen), "cases": results}
        options.output.write_text(json.dumps(summary, indent=2))
    failed = sum(result["outcome"] == "failed" for result in results.values())
    print(f"{failed} of {len(results)} cases failed. The results are in {options.output}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

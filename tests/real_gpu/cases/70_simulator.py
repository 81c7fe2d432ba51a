"""The simulated card's peaks against this card's, since the manual's figures come from the simulated one."""

import json
import subprocess
import sys
from functools import partial

from tests.real_gpu.machine import IS_SIMULATED, Skipped, on_simulator
from tests.real_gpu.support import train
from tests.real_gpu.workloads import gpt2, resnet18


def peaks(small):
    return {
        f"{build.__name__}, {mode}": train(partial(build, small), checkpoint=mode).peak
        for build in (gpt2, resnet18)
        for mode in ("off", "all")
    }


def check_peaks():
    """No ratio fails: the simulated card has no cuDNN workspaces, and the point is to learn by how much."""
    command = on_simulator("-m", __name__, *["small"] * IS_SIMULATED)
    finished = subprocess.run(command, capture_output=True, text=True, timeout=100)
    if finished.stderr.startswith("cudasim:"):
        raise Skipped(finished.stderr.strip())
    assert finished.returncode == 0, finished.stderr[-3000:]
    simulated = json.loads(finished.stdout.splitlines()[-1])
    return {
        name: {"bytes": peak, "simulated over real": round(simulated[name] / peak, 3)}
        for name, peak in peaks(IS_SIMULATED).items()
    }


if __name__ == "__main__":
    print(json.dumps(peaks(small="small" in sys.argv)))

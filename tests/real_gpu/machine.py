"""Which card the cases run on. This imports no torch, so the runner can start again on the simulator."""

import os
import sys
from pathlib import Path

IS_SIMULATED = "CUDASIM_MEMORY" in os.environ


class Skipped(Exception):
    """A case cannot run on this machine. The message says why."""


def on_simulator(*arguments):
    """Return the command that runs Python with these arguments on a simulated card."""
    simulator = str(Path(__file__).parents[1] / "cudasim/run")
    return [sys.executable, simulator, "--memory", "16GiB", sys.executable, *arguments]

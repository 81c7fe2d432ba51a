import subprocess
import sys

import pytest

SCRIPT = """
import pkgutil, sys, torch
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda path: resolve(path.replace(sys.argv[1], "Renamed"))
from torchdebug.memory.tracker import TrackingMeter
meter = TrackingMeter()
meter.start()
before, x = meter.allocated, torch.ones(256)
meter.stop()
print(meter.allocated - before)
"""


@pytest.mark.long
@pytest.mark.parametrize("name", ["OpOverload", "_schema"])
def test_the_cpu_is_still_metered_where_torch_has_renamed_a_part_of_its_operators(name):
    finished = subprocess.run([sys.executable, "-c", SCRIPT, name], capture_output=True, text=True)
    assert finished.stdout.strip() == "1024", finished.stderr

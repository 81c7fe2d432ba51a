import subprocess
import sys

SCRIPT = """
import pkgutil, torch
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda path: resolve(path.replace("OpOverload", "Renamed"))
from torchdebug.memory.tracker import TrackingMeter
meter = TrackingMeter()
meter.start()
before, x = meter.allocated, torch.ones(256)
meter.stop()
print(meter.allocated - before)
"""


def test_the_cpu_is_still_metered_where_torch_has_renamed_its_operator_class():
    finished = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert finished.stdout.strip() == "1024", finished.stderr

"""`make test-gpu` still runs, with none of the packages that a bare GPU machine may lack."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ABSENT = ("IPython", "ipywidgets", "matplotlib", "pytest", "torchvision")

pytestmark = pytest.mark.long


def test_every_case_passes(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    finished = subprocess.run(
        [sys.executable, "-m", "tests.real_gpu", "--output", tmp_path / "result.json"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    if finished.stderr.startswith("cudasim:") and "build failed" not in finished.stderr:
        pytest.skip(f"there is no GPU, and {finished.stderr}")
    assert finished.returncode == 0, finished.stdout + finished.stderr[-3000:]
    result = json.loads((tmp_path / "result.json").read_text())
    assert len(result["cases"]) == result["cases_planned"] > 15
    assert result["values_compared"] != ("dry run" in finished.stdout)

"""The quickstart runs from an installed copy, in a clean environment outside the checkout."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.install
def test_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*command):
        finished = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr[-3000:]
        return finished.stdout

    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    venv.create(tmp_path / "environment", with_pip=True)
    python = tmp_path / "environment" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    for name in ("run.py", "quickstart.ipynb"):
        shutil.copy(ROOT / "notebooks" / name, tmp_path)
    for source in (f"{next(tmp_path.glob('*.whl'))}[demo]", f"git+{ROOT.as_uri()}"):
        run(python, "-m", "pip", "install", source)
        assert "site-packages" in run(python, "-c", "import torchdebug; print(torchdebug.__file__)")
        assert "30 steps in 3 epochs" in run(python, "run.py", "quickstart.ipynb")
        run(python, "-m", "pip", "uninstall", "--yes", "torchdebug")
    shutil.rmtree(tmp_path / "environment")  # Several gigabytes.

import ctypes
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from IPython.core.interactiveshell import InteractiveShell
from torch.nn.modules import module
from traitlets.config import Config

from tests import gpu
from tests.support import Notebook
from torchdebug._torch_private import patches

os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection_finish():
    # Each cache reset collects garbage, and would otherwise walk all of torch's and transformers' objects.
    import torch._dynamo  # noqa: F401

    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def earlier_imports_frozen():
    """For the same reason, hide the libraries that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("cuda")
    if marker is None or gpu.INSIDE in os.environ:
        return None
    gpu.forward(pyfuncitem, marker)
    return True


@pytest.fixture(autouse=True)
def no_hook_left_behind():
    torch.manual_seed(0)
    before = patches.state()
    yield
    assert patches.state() == before
    # Reports tell a table that was emptied from one that was never used.
    for table in (module._global_forward_hooks, module._global_forward_pre_hooks):
        if not table:
            table.clear()


@pytest.fixture
def simulator():
    """The simulated card's fault injection, for tests marked `cuda(simulated=True)`."""
    return ctypes.CDLL(None)


@pytest.fixture
def notebook(capsys, tmp_path, monkeypatch):
    """A real IPython shell in this process, with the extension loaded."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.run_line_magic("load_ext", "torchdebug")
    yield Notebook(shell, capsys)
    shell.extension_manager.unload_extension("torchdebug")
    Notebook.close(shell)

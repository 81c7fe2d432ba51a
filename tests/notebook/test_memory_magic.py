import pickle

import pytest
import torch
from IPython.core.error import UsageError

from tests.support import run_in_kernel, text_of


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--relase", "did you mean --release?"),
        ("--dump", "expected one argument"),
        ("--allocator lots", "write it like expandable_segments:True"),
    ],
)
def test_a_mistake_gets_one_line(notebook, line, message):
    cell = notebook.attempt(f"%memory {line}")
    assert isinstance(cell.error, UsageError)
    assert message in cell.text and len(cell.text.splitlines()) == 1


def test_help(notebook):
    assert "--allocator" in notebook.run("%memory --help").text


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_cuda_there_is_no_history(notebook, tmp_path):
    assert "CUDA is not available" in notebook.run("%memory --record").text
    assert "CUDA is not available" in notebook.run(f"%memory --dump {tmp_path}/snapshot.pickle").text
    assert not (tmp_path / "snapshot.pickle").exists()


@pytest.mark.cuda
def test_the_dump_is_what_pytorchs_viewer_opens(notebook, tmp_path):
    from torch.cuda._memory_viz import trace_plot

    path = tmp_path / "my snapshot.pickle"
    notebook.run("%memory --record")
    notebook.run("import torch; x = torch.empty(12345, dtype=torch.uint8, device='cuda')")
    assert "memory_viz" in notebook.run(f"%memory --dump '{path}'").text
    snapshot = pickle.loads(path.read_bytes())
    assert ("alloc", 12345) in [(event["action"], event["size"]) for event in snapshot["device_traces"][0]]
    assert "<html>" in trace_plot(snapshot)
    assert "cannot write" in notebook.attempt(f"%memory --dump {tmp_path}/missing/snapshot.pickle").text
    notebook.run("%reload_ext torchdebug")
    assert not torch._C._cuda_isHistoryEnabled()


def test_in_a_real_kernel():
    *_, early, allocator, _, report, reset, released = run_in_kernel(
        "%load_ext torchdebug",
        "%memory",
        "%memory --allocator expandable_segments:True",
        """
        import torch, weakref
        def train():
            global alive
            activations = torch.empty(2**24)
            alive = weakref.ref(activations.untyped_storage())
            torch.empty(1 << 50)
        train()
        """,
        "%memory",
        "%memory --reset",
        "print(alive())",
    )
    assert "cpu: 0 B allocated" in text_of(early)
    assert "in the environment" in text_of(allocator)
    assert "the last traceback" in report.outputs[0].data["text/html"]
    assert "image/png" in reset.outputs[0].data and "reserved before" in text_of(reset)
    assert "64.0 MiB came back" in text_of(released) and text_of(released).endswith("None\n")

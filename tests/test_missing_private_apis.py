import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchdebug
from torchdebug.memory.release import release

SCRIPT = """
import torch, torch._dynamo
del torch._lazy_clone, torch._C._push_on_torch_dispatch_stack, torch.autograd._get_sequence_nr
import torchdebug
for name in torchdebug.__all__:
    getattr(torchdebug, name)
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
optimizer = torch.optim.SGD(model.parameters())
def step():
    model(torch.ones(2)).sum().backward()
    optimizer.step()
with torchdebug.TrainingRun(model, optimizer) as run:
    run.step(step), run.step(step)
print(run.report)
"""


def test_a_missing_private_api_turns_its_feature_off_with_a_sentence():
    finished = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "2 steps" in finished.stdout
    assert "Checkpointing is off: torch" in finished.stdout and "has no torch._lazy_clone." in finished.stdout
    assert "Dating autograd graphs is off" in finished.stdout


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("_cuda_hasPrimaryContext", lambda: torchdebug.reset_caches()),
        ("_cuda_clearCublasWorkspaces", lambda: release(list, {})),
        ("_accelerator_getAllocatorSettings", lambda: torchdebug.configure_allocator("max_split_size_mb:64")),
    ],
    ids=["contexts", "workspaces", "settings"],
)
def test_a_feature_with_no_report_tells_the_log_once(name, use, monkeypatch, caplog):
    held = torch.ones(4, device="cuda")
    monkeypatch.delattr(torch._C, name, raising=False)
    use(), use()
    [sentence] = caplog.messages
    assert f"is off: torch {torch.__version__} has no torch._C.{name}." in sentence
    assert torch.cuda.memory_allocated() >= held.nbytes


def test_no_private_name_of_torch_is_outside_the_fence():
    package, private = Path(torchdebug.__file__).parent, re.compile(r"\btorch(?:\.\w+)*\._[a-zA-Z]")
    users = {path.parent.name for path in package.rglob("*.py") if private.search(path.read_text("utf-8"))}
    assert users == {"_torch_private"}

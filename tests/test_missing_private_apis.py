import subprocess
import sys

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

import ast
import json
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

import torchdebug
from tests.lacking_torch import PROBES
from tests.test_torch_frames import NAMES_READ
from torchdebug import _torch_private
from torchdebug.memory.reset import release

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


@pytest.mark.long
def test_a_missing_private_api_turns_its_feature_off_with_a_sentence():
    finished = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "2 steps" in finished.stdout
    assert "Checkpointing is off: torch" in finished.stdout and "has no torch._lazy_clone." in finished.stdout
    assert "Dating autograd graphs is off" in finished.stdout


HIDDEN_FIELDS = """
import torch, torch._dynamo
class Gone:
    def __get__(self, *_):
        raise AttributeError
torch.Tensor._version = torch.Tensor._base = Gone()
import torchdebug
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
optimizer = torch.optim.SGD(model.parameters())
def step(fails):
    model(torch.ones(2)).sum().backward()
    if fails:
        raise torch.OutOfMemoryError("CUDA out of memory")
    optimizer.step()
try:
    with torchdebug.TrainingRun(model, optimizer) as run:
        run.step(step, False), run.step(step, True)
except torch.OutOfMemoryError as error:
    print(run.report, torchdebug.explain(error), torchdebug.memory_report())
"""


@pytest.mark.long
def test_without_the_fields_of_a_tensor_a_run_trains_and_refuses_to_retry():
    finished = subprocess.run([sys.executable, "-c", HIDDEN_FIELDS], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    lack = f"is off: torch {torch.__version__} has no torch.Tensor._version."
    assert "1 step" in finished.stdout and f"Checkpointing {lack}" in finished.stdout
    assert f"no   the state can be restored (Rolling a step back {lack})" in finished.stdout


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("_cuda_hasPrimaryContext", lambda: torchdebug.reset_caches()),
        ("_cuda_clearCublasWorkspaces", lambda: release(list, {})),
    ],
    ids=["contexts", "workspaces"],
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


ONLY_WITH_RANKS = {"Retrying under torch.distributed", "Agreeing between ranks on a failure or a debug shell"}
OPTIONAL = {
    *("_auto_collation", "_collate_fn", "_num_workers", "_send_idx"),  # Without them no sample is named.
    *("_workers", "_persistent_workers"),  # Without them any older worker keeps the stop button from pausing.
    # Only some versions of torch have these, and the others need none.
    *("_accelerator_setAllocatorSettings", "_accelerator_getAllocatorSettings"),
    *("_fix_weakref", "_maybe_set_eval_frame"),
    *("_get_fp32_precision_getter", "_set_fp32_precision_setter"),
    *("_create_function_from_trace", "_create_function_from_trace_with_dict", "_create_graph_by_tracing"),
    *("_create_method_from_trace", "_create_method_from_trace_with_dict"),
    # Only an instance of a tracing mode has it. The programs in tests/unchanged fail without it.
    "_mode_key",
    # Each has a fallback beside it that loses nothing.
    *("_op", "_forward_cls", "_timeout", "_cuda_getCurrentRawStream"),
    # The table of patches reads these for the tests' check for leftovers, and for nothing else.
    *("_dispatch_dump", "_dispatch_has_kernel_for_dispatch_key"),
    # Without it, a diagnosis only leaves out a size.
    "_saved_self_sym_sizes",
    # Without it, a check stays silent.
    "_num_workers",
}


def private_names_in(text):
    return set(re.findall(r"(?<!\w)_[a-zA-Z]\w*", text))


def is_operator(text):
    """The fence knows these by name, and calls none: one that torch lacks is never met."""
    return text == "_foreach_" or any(hasattr(space, text) for space in (torch.ops.aten, torch.ops.c10d))


def test_every_private_name_in_the_fence_is_probed():
    used, probed = set(), set(re.findall(r"\w+", repr(NAMES_READ)))
    for path in Path(_torch_private.__file__).parent.glob("[!_]*.py"):
        names = vars(import_module(f"{_torch_private.__name__}.{path.stem}"))
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            match node:
                case ast.Call(ast.Name(probe), arguments) if probe in PROBES:
                    for part in (part for each in arguments for part in ast.walk(each)):
                        value = names.get(part.id) if isinstance(part, ast.Name) else None
                        probed |= set(re.findall(r"\w+", f"{value!r} {getattr(part, 'value', '')}"))
                case ast.Call(ast.Attribute(ast.Attribute(_, "f_locals")), [ast.Constant(variable), *_]):
                    used |= {variable} - {"self"}
                case ast.Attribute(owner, name) if ast.unparse(owner) not in ("self", "sys"):
                    used |= private_names_in(name)
                case ast.Constant(str(text)) if " " not in text and not is_operator(text):
                    used |= private_names_in(text)
    assert {"_version", "_call_impl", "_comm_hooks", "t_outputs"} <= used
    prefixes = {name for name in used if name.endswith("_") and any(name in each for each in probed)}
    assert used - probed - prefixes == OPTIONAL


@pytest.mark.long
@pytest.mark.skipif(not hasattr(os, "fork"), reason="each feature is tried in a fork")
def test_every_feature_can_be_done_without():
    job = [sys.executable, "-m", "tests.lacking_torch"]
    finished = subprocess.run(job, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-5000:]
    said = json.loads(finished.stdout)
    whole = said.pop("")
    assert " is off: " not in whole
    assert not [feature for feature, text in said.items() if "could not explain" in text]
    silent = {feature for feature, text in said.items() if f"{feature} is off: " not in text}
    assert len(said) > 15 and silent == ONLY_WITH_RANKS

"""The stop button in a real kernel, which signals the kernel's whole process group."""

import pytest
from jupyter_client.manager import start_new_kernel

from tests.shell.test_kernel import Kernel, Reply

pytestmark = pytest.mark.long

COMMON = """
%load_ext torchdebug
import gc, hashlib, multiprocessing, os, sys, time, torch, torchdebug, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
multiprocessing.set_start_method("fork", force=True)  # Only forked workers survive the button.
stdout = sys.stdout  # Lightning's progress bar redirects it.

def ask_for_the_button(module, args):
    calls.append(1)
    if len(calls) == 3 and wants_button:
        print("press now", file=stdout, flush=True)
        while not os.path.exists("pressed"):
            time.sleep(0.01)
        os.remove("pressed")

def watched(layer):
    global calls
    calls = []
    layer.register_forward_pre_hook(ask_for_the_button)

def checksum():
    values = [each.flatten().double() for each in model.state_dict().values()]
    return hashlib.sha1(torch.cat([*values, torch.rand(2)]).numpy()).hexdigest()

def small_net():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 3))
    watched(net[0])
    return net, list(zip(torch.randn(32, 8), torch.randint(3, (32,))))
"""
FUNCTION = """
model, data = small_net()
loader = DataLoader(data, batch_size=8, shuffle=True, **LOADER)
def train():
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
"""
TRAINER = """
import transformers
torch.manual_seed(0)
config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50, n_positions=8)
model = transformers.GPT2LMHeadModel(config)
watched(model.transformer.h[0])
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (32, 8))]
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=4, gradient_accumulation_steps=2, num_train_epochs=2, use_cpu=True,
    dataloader_num_workers=2, warmup_steps=2, save_strategy="no", report_to=[],
)
train = transformers.Trainer(model, arguments, train_dataset=data).train
"""
LIGHTNING = """
import lightning as L
class Classifier(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net
    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
net, data = small_net()
model = Classifier(net)
def train():
    trainer = L.Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(data, batch_size=8, shuffle=True, num_workers=1))
"""
# The set-up, the step that the third call is in, a layer, a call of the model, and the batch in its frame.
PROGRAMS = {
    "function": (f"LOADER = {{}}{FUNCTION}", 3, "2", "model(torch.randn(4, 8))", "x"),
    "trainer": (TRAINER, 2, "transformer.h.1.mlp", "model(data[0]['labels'][None])", "inputs['labels']"),
    "lightning": (LIGHTNING, 3, "net.2", "model.net(torch.randn(4, 8))", "batch[0]"),
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    manager, client = start_new_kernel(kernel_name="python3", cwd=folder)
    kernel = Kernel(client)
    kernel.manager, kernel.folder = manager, folder
    assert kernel.run(COMMON).status == "ok"
    yield kernel
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def succeed(kernel, source):
    reply = kernel.run(source)
    assert reply.status == "ok", reply.text
    return reply


def train_and_press_stop(kernel):
    """The step goes on only once the kernel has said that it is pausing."""
    messages = []

    def watch(message):
        messages.append(message)
        text = message["content"].get("text", "")
        if "press now" in text:
            kernel.manager.interrupt_kernel()
        if "Pausing before the next update" in text:
            (kernel.folder / "pressed").touch()

    source = "%%train_step\nwants_button = True\ntrain()"
    reply = kernel.client.execute_interactive(source, output_hook=watch, stop_on_error=False, timeout=60)
    return Reply(reply["content"]["status"], messages)


@pytest.mark.parametrize("name", PROGRAMS)
def test_pause_run_cells_resume_and_end_bit_identical(kernel, name):
    setup, step, layer, call, batch = PROGRAMS[name]
    succeed(kernel, f"wants_button = False\n{setup}\ntrain()")
    expected = succeed(kernel, "checksum()").text
    succeed(kernel, setup)
    reply = train_and_press_stop(kernel)
    assert reply.status == "error" and f"Paused in step {step}, before the update" in reply.text
    assert "One step" in str(succeed(kernel, "torchdebug.paused()").messages)
    assert "float32[4, 8, 16]" in succeed(kernel, f"torchdebug.paused()[{layer!r}]").text or name != "trainer"
    assert succeed(kernel, f"%%debug_shell\n{batch}.shape[-1]").text == "8"
    succeed(kernel, f"{call}; model.eval();")
    assert kernel.run("1 / 0").status == "error"
    assert f"Paused in step {step + 2}" in kernel.run("%resume 2").text
    reply = succeed(kernel, "%resume")
    assert "8 steps in 2 epochs" in reply.text and any("image/png" in each for each in reply.bundles)
    assert succeed(kernel, "checksum()").text == expected


@pytest.mark.parametrize("name", ["trainer", "lightning"])
def test_stopping_a_trainer_leaves_the_kernel_usable(kernel, name):
    succeed(kernel, PROGRAMS[name][0])
    train_and_press_stop(kernel)
    reply = succeed(kernel, "torchdebug.paused().stop()")
    assert "has ended" in reply.text and "(interrupted)" in str(reply.messages)
    assert succeed(kernel, "multiprocessing.active_children()").text == "[]"


@pytest.mark.parametrize(
    "setup",
    [
        f"LOADER = dict(num_workers=1, persistent_workers=True){FUNCTION}next(iter(loader));",
        f"LOADER = dict(num_workers=1, multiprocessing_context='spawn'){FUNCTION}",
    ],
    ids=["older than the run", "spawned"],
)
def test_where_workers_die_the_button_interrupts(kernel, setup):
    succeed(kernel, setup)
    reply = train_and_press_stop(kernel)
    assert "Not pausing" in reply.text and "KeyboardInterrupt" in reply.text
    succeed(kernel, "del loader; gc.collect();")


@pytest.mark.parametrize(
    "earlier",
    [
        "batches = iter(DataLoader(data, num_workers=1)); next(batches);",
        "%%train_step\nwants_button = False\ntrain()\ncalls.clear()",
    ],
    ids=["a leftover iterator", "persistent workers of an earlier run"],
)
def test_older_workers_that_are_unused_or_survive_do_not_prevent_a_pause(kernel, earlier):
    succeed(kernel, f"LOADER = dict(num_workers=1, persistent_workers=True){FUNCTION}")
    succeed(kernel, earlier)
    assert "Paused in step 3" in train_and_press_stop(kernel).text
    assert "8 steps" in succeed(kernel, "%resume").text
    succeed(kernel, "batches = loader = None; gc.collect();")


@pytest.mark.parametrize("opening", ["breaks=[3]", "shell=True"])
def test_looking_at_a_prompt_changes_nothing(kernel, opening):
    setup = PROGRAMS["function"][0]
    succeed(kernel, f"wants_button = False\n{setup}\ntrain()")
    expected = succeed(kernel, "checksum()").text
    typed = ["model(torch.randn(4, 8)).shape", "model.eval();", "torchdebug.paused()", "exit"]
    reply = kernel.run(f"{setup}\nwith torchdebug.TrainingRun({opening}):\n    train()", typed)
    assert "Put back: train or eval mode" in reply.text and "8 steps" in reply.text
    assert ("Paused in step 3" in reply.text) == ("breaks" in opening)
    assert succeed(kernel, "checksum()").text == expected

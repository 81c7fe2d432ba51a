"""PyTorch's real allocator. The simulated card copies bytes, but computes none."""

import io

import pytest
import torch

from tests.real_work.twice import PRELUDE
from torchdebug._util.sizes import GIB, MIB
from torchdebug.memory.moved import MOVED

GPT2 = """
import transformers
with torch.device("cuda"):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **size)).train()
opt = torch.optim.AdamW(model.parameters())
def train(batches):
    for ids in batches:
        ids = ids.cuda()
        model(ids, labels=ids).loss.backward()
        opt.step()
        opt.zero_grad()
def batch(*shape): return torch.zeros(shape, dtype=torch.long)
"""
SMALL = "size = dict(n_layer=6, n_embd=1024, n_head=8, vocab_size=512)"
TRAINERS = {
    "function": "train(batches)",
    "trainer": """
arguments = transformers.TrainingArguments(
    "out", report_to=[], save_strategy="no", num_train_epochs=1, per_device_train_batch_size=1
)
arguments._n_gpu, left = 1, iter(batches)
collate = lambda _: dict.fromkeys(("input_ids", "labels"), next(left))
transformers.Trainer(model, arguments, collate, [{"input_ids": 0}] * len(batches)).train()
""",
    "lightning": """
import lightning as L
class Net(L.LightningModule):
    def training_step(self, ids): return self.net(ids, labels=ids).loss
    def configure_optimizers(self): return opt
net = Net(); net.net = model
L.Trainer(devices=1, logger=False, enable_checkpointing=False, max_epochs=1).fit(
    net, torch.utils.data.DataLoader(batches, batch_size=None)
)
""",
}


@pytest.mark.cuda(simulated=True)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "function" else pytest.mark.long) for name in TRAINERS]
)
def test_one_long_batch_is_survived(notebook, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebook.run(
        f"{PRELUDE}{SMALL}{GPT2}batches = [batch(1, 32)] * 6 + [batch(8, 1024)] + [batch(1, 32)] * 2"
    )
    notebook.run(f"%%train_step -o report\n{TRAINERS[name]}")
    report = notebook["report"]
    assert report.steps == 9 and {each.step for each in report.decisions} == {7}
    assert "of optimizer state to the host and went on" in str(report) and not MOVED


@pytest.mark.cuda(simulated=True)
def test_a_batch_that_ran_out_of_memory_is_survived_when_it_comes_again(notebook):
    notebook.run(f"{PRELUDE}{SMALL}{GPT2}batches = [batch(1, 32)] * 7 + [batch(8, 1024)]")
    notebook.run("%%train_step -o report\nfor epoch in range(2): train(batches)")
    assert "Memory ran out in 2 steps" in str(notebook["report"])


@pytest.mark.long
@pytest.mark.cuda(memory="1536MiB", devices=1, simulated=True)
def test_gpt2_trains_on_a_card_that_cannot_hold_its_optimizer(notebook):
    notebook.run(f"{PRELUDE}size = dict(){GPT2}")
    notebook.run("%%train_step -o report\ntrain([batch(4, 256)] * 4)")
    assert notebook["report"].steps == 4 and notebook["report"].moved > GIB / 2


@pytest.mark.cuda(simulated=True)
def test_what_has_no_room_stays_on_the_host_and_can_be_read(notebook):
    notebook.run(PRELUDE + "marked = torch.arange(2.0**24).cuda()\nmodel = nn.Linear(4, 4).cuda()")
    cell = notebook.run("""
        %%train_step -o report
        model(marked[:4]).sum().backward()
        held = [torch.empty(2**24, device="cuda") for _ in range(40)]
    """)
    assert "are still on the host, as cuda:0 has no room" in cell.text
    marked = notebook["marked"]
    assert sum(entry.nbytes for entry in MOVED.values()) >= 9 * 64 * MIB
    torch.save(marked, saved := io.BytesIO())
    assert marked[5000].item() == torch.load(io.BytesIO(saved.getvalue()), "cpu")[5000] == 5000
    notebook.run("%%train_step\ndel held\nmodel(marked[:4]).sum().backward()")
    assert not MOVED and marked[7].item() == 7


@pytest.mark.cuda
def test_an_update_whose_temporaries_are_the_peak_is_made_in_buckets(notebook):
    notebook.run(f"{PRELUDE}{SMALL}{GPT2}")
    for name, options in (("plain", "--checkpoint off"), ("report", "")):
        notebook.run(f"%%train_step -o {name} {options}\ntrain([batch(1, 8)] * 3)")
    assert notebook["report"].history[-1].peak < notebook["plain"].history[-1].peak - 200 * MIB
    assert not notebook["report"].decisions and len(notebook["opt"].param_groups) == 1

"""Silent faults under the trainers. `twice` requires that the healthy programs here draw no finding."""

import pytest

from tests.findings.programs import FAULTY, SETUP
from tests.real_work.twice import load

TRAINERS = {
    "lightning": """
import lightning as L
class Task(L.LightningModule):
    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        return opt
task = Task()
task.net = model
trainer = L.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, max_epochs=1)
def train():
    trainer.fit(task, torch.utils.data.DataLoader(data, batch_size=None))
""",
    "transformers.trainer": """
from transformers import Trainer, TrainingArguments
class Task(nn.Module):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.net(x), labels)}
task = Task()
task.net = model
arguments = TrainingArguments("out", use_cpu=True, report_to=[], save_strategy="no", max_steps=12)
rows = [{"x": x, "labels": y} for batch in data for x, y in zip(*batch)]
train = Trainer(task, arguments, train_dataset=rows, optimizers=(opt, None)).train
""",
}
NAMES = [
    *("untrained_weights replaced", "untrained_weights in a list", "detached_part", "zero_gradients"),
    *("double_activation", "raw_images", "batch_first", "nonfinite_loss input"),
]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("library", TRAINERS)
def test_a_fault_is_found_under_a_trainer(notebook, tmp_path, monkeypatch, library, name):
    load(library)
    monkeypatch.chdir(tmp_path)
    notebook.run(f"{SETUP}{FAULTY[name][0]}\n{TRAINERS[library]}")
    notebook.run("%%train_step -o report --reset never\ntrain()")
    assert [finding.kind for finding in notebook["report"].findings] == name.split()[:1]

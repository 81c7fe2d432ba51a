"""Lightning, which runs forward and backward inside the optimizer's step."""

import pytest

from tests.real_work.twice import PRELUDE, has_note, load, twice, without_checkpointing

TINY = """
def block():
    return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout2d(0.1))
head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)
net = nn.Sequential(nn.Conv2d(3, 8, 1), *(block() for _ in range(8)), *head)
images = torch.randn(32, 3, 32, 32)
"""
RESNET = """
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

class Block(nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(a, b, 3, b // a, 1, bias=False), nn.BatchNorm2d(b)
        self.conv2, self.bn2 = nn.Conv2d(b, b, 3, 1, 1, bias=False), nn.BatchNorm2d(b)
        shortcut = [] if a == b else [nn.Conv2d(a, b, 1, 2, bias=False), nn.BatchNorm2d(b)]
        self.downsample = nn.Sequential(*shortcut)
    def forward(self, x):
        out = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        out += self.downsample(x)
        return out.relu_()

net = nn.Sequential()
net.conv1, net.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
net.relu, net.pool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
for number, (a, b) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
    net.add_module(f"layer{number}", nn.Sequential(Block(a, b), Block(b, b)))
net.average, net.flatten, net.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
net.fc = nn.Linear(512, 10)
images = torch.rand(32, 3, 160, 160)
"""
HOLDERS = ("model", "trainer.optimizers[0]")
FIT = "trainer.fit(model, loader, validation)"


def trainer(**arguments):
    return f"""
import lightning as L
class Classifier(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net
    def training_step(self, batch):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss
    def validation_step(self, batch):
        log.append(F.cross_entropy(self.net(batch[0]), batch[1]).item())
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)
model, labels = Classifier(net), torch.randint(10, (len(images),))
loader = torch.utils.data.DataLoader(list(zip(images, labels)), batch_size=16, shuffle=True)
validation = torch.utils.data.DataLoader(loader.dataset[:4], batch_size=4)
trainer = L.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, **{arguments})
"""


@pytest.fixture(scope="module", autouse=True)
def libraries():
    load("lightning")


def test_lightning(notebook):
    setup = TINY + trainer(max_epochs=2, gradient_clip_val=1.0)
    report = twice(notebook, setup, FIT, holders=HOLDERS)
    assert (report.ending, report.steps, report.leak) == ("finished", 4, None)
    assert [phase.name for phase in report.phases] == ["forward", "backward", "update"]
    assert report.peak < without_checkpointing(notebook, setup, FIT).peak - report.spared / 2


def test_lightning_with_accumulation_and_mixed_precision(notebook):
    setup = TINY + trainer(max_epochs=1, accumulate_grad_batches=2, precision="bf16-mixed")
    report = twice(notebook, setup, FIT, holders=HOLDERS)
    assert report.steps == notebook["trainer"].global_step == 1
    assert report.spared


def test_max_steps_stops_lightning_cleanly(notebook):
    notebook.run(PRELUDE + TINY + trainer(max_epochs=9))
    cell = notebook.run(f"%%train_step -o report --max-steps 3\n{FIT}")
    report = notebook["report"]
    assert (report.ending, report.steps, notebook["trainer"].global_step) == ("stopped", 3, 3)
    assert "Traceback" not in cell.text and not has_note(report, "half-way")


@pytest.mark.download
def test_fine_tuning_resnet_18(notebook):
    setup = RESNET + trainer(max_epochs=1)
    report = twice(notebook, setup, FIT, holders=HOLDERS)
    assert (report.steps, report.leak) == (2, None)
    assert report.spared > 100 * 2**20
    # What is left is the stem's backward, with five maps of up to 25 MiB beside every gradient.
    assert report.peak < 0.9 * without_checkpointing(notebook, setup, FIT).peak

"""The post-mortem of a real trainer that was interrupted."""

import logging
import signal

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

pytestmark = pytest.mark.filterwarnings("ignore")

HUGGING_FACE = """
import transformers
sizes = dict(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes))
layer = model.classifier
arguments = transformers.TrainingArguments(folder, report_to=[], use_cpu=True, disable_tqdm=True)
trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": 0}] * 8)
"""
LIGHTNING = """
import lightning, torch
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
model = Net()
layer = model.layer
trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
loader = torch.utils.data.DataLoader(torch.ones(8, 2), batch_size=8)
"""
TRAINERS = {
    "transformers": (HUGGING_FACE, "trainer.train()", "inputs['input_ids']"),
    "lightning": (LIGHTNING, "trainer.fit(model, loader)", "batch"),
}


def interrupt(*_):
    raise KeyboardInterrupt


# A signal adds no frame of the user's, so this one passes for torch's.
interrupt = type(interrupt)(interrupt.__code__, {"__name__": "torch", "__builtins__": __builtins__})


@pytest.mark.parametrize("library", TRAINERS)
@pytest.mark.parametrize("moment", ["forward", "backward", "update"])
def test_the_post_mortem_opens_on_the_batch(notebook, tmp_path, request, caplog, library, moment):
    pytest.importorskip(library)
    handler = signal.getsignal(signal.SIGINT)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))  # Lightning leaves it ignored.
    caplog.set_level(logging.ERROR, "lightning.pytorch")  # Its handler has an earlier test's stream.
    setup, train, batch = TRAINERS[library]
    notebook.run(f"folder = {str(tmp_path)!r}\n{setup}")
    register = {
        "forward": notebook["layer"].register_forward_hook,
        "backward": notebook["layer"].weight.register_hook,
        "update": register_optimizer_step_post_hook,
    }
    with register[moment](interrupt):
        text = notebook.attempt(train).text
    assert "%debug_shell shows its frames" in text and len(text.splitlines()) < 35
    assert notebook.run(f"%%debug_shell\n{batch}.shape").value == (8, 2)

"""Silent faults under the trainers. `twice` requires that the healthy programs here draw no finding."""

import pytest

from tests.findings import language_models
from tests.findings.programs import FAULTY, SETUP
from tests.real_work.twice import has_note, load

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


@pytest.mark.parametrize("name", ["no_causal_mask", "padding_in_loss"])
@pytest.mark.parametrize("library", TRAINERS)
def test_a_language_models_fault_is_found_under_a_trainer(notebook, tmp_path, monkeypatch, library, name):
    load(library)
    monkeypatch.chdir(tmp_path)
    classes_first = "model = Net(lambda m, x: m.inner(x).mT, inner=model)"
    notebook.run(f"{SETUP}{language_models.FAULTY[name][0]}\n{classes_first}\n{TRAINERS[library]}")
    notebook.run("%%train_step -o report --reset never\ntrain()")
    assert [finding.kind for finding in notebook["report"].findings] == [name]


TEXTS = """
import pydoc_data.topics, torch, transformers as hf
torch.manual_seed({seed})
words = pydoc_data.topics.topics["assignment"].split()
starts, lengths = torch.randint(900, (3, 3)).tolist(), torch.randint(3, 9, (3, 3)).tolist()
texts = [[" ".join(words[at : at + n]) for at, n in zip(*batch)] for batch in zip(starts, lengths)]
tokenizer = hf.AutoTokenizer.from_pretrained("{name}")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = hf.{head}.from_pretrained("{name}", attn_implementation="{attention}").train()
opt = torch.optim.SGD(model.parameters(), 1e-4)
"""
FINE_TUNE = """%%train_step -o report --reset never
for batch in texts:
    tokenizer.padding_side = "{side}"
    batch = tokenizer(batch, padding="max_length", truncation=True, max_length=20, return_tensors="pt")
    ids, mask = batch.input_ids, batch.attention_mask
    masked = ids.masked_fill(mask == 0, -100)
    hidden = torch.rand(ids.shape) < 0.3
    model({arguments}).loss.backward()
    opt.step()
    opt.zero_grad()
"""
GPT2 = "distilbert/distilgpt2", "AutoModelForCausalLM"
T5 = "google-t5/t5-small", "AutoModelForSeq2SeqLM"
BERT = "sentence-transformers/all-MiniLM-L6-v2"
RIGHT_LABELS = "ids, attention_mask=mask, labels=masked"
ALL_LABELS = "ids, attention_mask=mask, labels=ids"
PRETRAINED = {
    "causal": (*GPT2, RIGHT_LABELS, []),
    "causal with padding": (*GPT2, ALL_LABELS, ["padding_in_loss"]),
    "causal shifted": (*GPT2, "ids[:, :-1], labels=masked[:, 1:]", ["shifted_twice"]),
    "seq2seq": (*T5, RIGHT_LABELS, []),
    "seq2seq with padding": (*T5, ALL_LABELS, ["padding_in_loss"]),
    "masked": (
        BERT,
        "AutoModelForMaskedLM",
        "ids.masked_fill(hidden, 103), labels=ids.where(hidden, -100)",
        [],
    ),
    "an encoder as a decoder": (BERT, "AutoModelForCausalLM", RIGHT_LABELS, ["no_causal_mask"]),
}


@pytest.mark.download
@pytest.mark.parametrize(
    ("seed", "attention", "side"), [(0, "sdpa", "right"), (1, "eager", "right"), (2, "eager", "left")]
)
@pytest.mark.parametrize("case", PRETRAINED)
def test_fine_tuning_a_pretrained_model_draws_only_true_findings(notebook, case, seed, attention, side):
    load("transformers")
    name, head, arguments, kinds = PRETRAINED[case]
    if kinds == ["no_causal_mask"] and side == "left":
        kinds = []  # No row has a label at its first position.
    notebook.run(TEXTS.format(seed=seed, name=name, head=head, attention=attention))
    notebook.run(FINE_TUNE.format(arguments=arguments, side=side))
    assert [finding.kind for finding in notebook["report"].findings] == kinds
    assert not has_note(notebook["report"], "was dropped")

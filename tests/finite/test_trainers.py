"""The first NaN under other people's loops, and with a vocabulary so large that the loss goes by chunks."""

import weakref

import pytest
import torch
from torch import nn

from tests.finite.test_explained import SAMPLE, explained
from tests.real_work.twice import load
from torchdebug import TrainingRun, explain

# One token, which only sample 37 has, is embedded so large that its square is past float16's range.
LANGUAGE_MODEL = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

class Norm(nn.Module):
    def forward(self, x):
        x = x.half()
        square = x * x
        return (x - square.mean(-1, keepdim=True)).float()

def build(vocabulary=64, length=16):
    config = GPT2Config(
        vocab_size=vocabulary, n_positions=length, n_embd=16, n_layer=2, n_head=2, tie_word_embeddings=False,
        attn_implementation="eager",
    )
    model = GPT2LMHeadModel(config)
    model.transformer.h[1].ln_2 = Norm()
    model.transformer.wte.weight.data[63] = 444
    rows = torch.randint(63, (48, length))
    rows[37, 7] = 63
    return model, [dict(input_ids=row, labels=row, attention_mask=torch.ones_like(row)) for row in rows]
"""
TRAINER = """
model, dataset = build()
arguments = TrainingArguments(
    "out", use_cpu=True, report_to=[], save_strategy="no", num_train_epochs=1, disable_tqdm=True, {},
)
trainer = Trainer(model, arguments, train_dataset=dataset)
"""
OVERFLOW = "came from mul in transformer.h.1.ln_2, at `square = x * x`"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def transformers():
    load("transformers.trainer", "transformers.models.gpt2.modeling_gpt2")


@pytest.mark.parametrize(
    "arguments",
    [
        "per_device_train_batch_size=8",
        "per_device_train_batch_size=2, gradient_accumulation_steps=5, dataloader_num_workers=1, bf16=True",
        "per_device_train_batch_size=4, gradient_checkpointing=True",
    ],
)
def test_a_float16_overflow_caused_by_one_sample_is_named_under_trainer(notebook, transformers, arguments):
    text = explained(notebook, LANGUAGE_MODEL + TRAINER.format(arguments), "trainer.train()")
    assert OVERFLOW in text and "It overflowed float16" in text
    assert f"of the batch {SAMPLE}, first at position 7" in text
    assert "True" in notebook.run("%%debug_shell transformer.h.1.ln_2\nprint(x.max() > 400)").text
    assert "GPT2Block" in notebook.run("%%debug_shell transformer.h.1\nprint(type(self))").text


@pytest.mark.parametrize(
    "loss",
    [
        "model(**batch).loss",
        "F.cross_entropy(model(batch['input_ids']).logits.float().flatten(0, 1), batch['labels'].flatten())",
    ],
)
def test_a_loss_by_chunks_is_followed(notebook, transformers, loss):
    changes = "model, dataset = build(20_000, 64); model.bfloat16(); dataset = dataset[:40]\n"
    changes += "model.transformer.h[1].ln_2.register_forward_hook(lambda module, args, out: out.bfloat16())"
    loop = f"""opt = optimizer_of(model)
for batch in DataLoader(dataset, batch_sampler=[list(range(30, 40))]):
    {loss}.backward()
    opt.step()"""
    text = explained(notebook, LANGUAGE_MODEL + changes, loop)
    assert OVERFLOW in text and f"row 7 of the batch {SAMPLE}" in text


def test_lightning(notebook):
    load("lightning")
    changes = """
import lightning as L
Y[37] = 0
class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 3)
        self.second = Apply(lambda x: x.abs().log())
    def training_step(self, batch):
        x, y = batch
        return self.second(self.first(x).tanh() * y).mean()
    def configure_optimizers(self):
        return optimizer_of(self)
model = Regressor()
trainer = L.Trainer(
    max_epochs=1, accelerator="cpu", accumulate_grad_batches=3, logger=False, enable_checkpointing=False,
    enable_progress_bar=False, enable_model_summary=False,
)
"""
    text = explained(notebook, changes, "trainer.fit(model, DataLoader(dataset, **options))")
    assert "came from log in second" in text and SAMPLE in text
    assert "Apply" in notebook.run("%%debug_shell second\nprint(type(self))").text


def test_a_script():
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters())
    x = torch.ones(4, 3)
    x[2, 0] = torch.nan
    with pytest.raises(FloatingPointError) as caught, TrainingRun(model, optimizer, check_finite=True):
        model(x).sum().backward()
        optimizer.step()
    first, second = explain(caught.value).causes
    assert "already in the input of Linear" in first and "`model(x).sum().backward()`" in first
    assert second == "It comes from row 2 of the batch."


class Counted(nn.Module):
    """A layer that notes how many of such layers' results are stored at once."""

    def __init__(self, results, counts):
        super().__init__()
        self.linear = nn.Linear(64, 64)
        self.count = lambda storage: (results.add(storage), counts.append(len(results)))

    def forward(self, x):
        out = self.linear(x).tanh()
        self.count(out.untyped_storage())
        return out


@pytest.mark.parametrize(("loss", "operation"), [(torch.log, "log"), (torch.sqrt, "SqrtBackward0")])
def test_explaining_does_not_store_all_activations(loss, operation):
    results = weakref.WeakSet()
    counts = []
    model = nn.Sequential(*(Counted(results, counts) for _ in range(36)))
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(FloatingPointError) as caught, TrainingRun(model, optimizer, check_finite=True):
        loss(model(torch.ones(1024, 64)) * 0).sum().backward()
        counts.clear()
        optimizer.step()
    assert f"came from {operation}" in explain(caught.value).causes[0]
    assert max(counts) <= 12


@pytest.mark.cuda
def test_backward_is_repeated_on_the_devices_own_thread():
    """A simulated card computes nothing, so the values only pass through it."""
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(FloatingPointError) as caught, TrainingRun(model, optimizer, check_finite=True):
        (model(torch.ones(4, 3)) * 0).sqrt().exp().cuda().cpu().exp().sum().backward()
        optimizer.step()
    assert "came from SqrtBackward0" in explain(caught.value).causes[0]

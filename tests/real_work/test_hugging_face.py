"""Hugging Face's Trainer and accelerate."""

import pytest

from tests.real_work.twice import PRELUDE, has_note, load, twice, without_checkpointing

TINY = """
from transformers import GPT2Config, GPT2LMHeadModel
config = GPT2Config(vocab_size=64, n_positions=64, n_embd=32, n_layer=3, n_head=2, use_cache=False)
model = GPT2LMHeadModel(config)
rows = torch.randint(64, (32, 64))
"""
PRETRAINED = """
import pydoc_data.topics
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
text = pydoc_data.topics.topics["assignment"]
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
rows = torch.tensor(tokenizer(text).input_ids[:512]).view(4, 128)
"""
LORA = """
from peft import LoraConfig, get_peft_model
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True))
"""
HOLDERS = ("model", "trainer.optimizer", "trainer.lr_scheduler")
TRAIN = "trainer.train().training_loss"


def trainer(batch=8, **arguments):
    return f"""
from transformers import Trainer, TrainingArguments
arguments = TrainingArguments(
    "out", use_cpu=True, report_to=[], save_strategy="no", num_train_epochs=1, disable_tqdm=True,
    per_device_train_batch_size={batch}, **{arguments},
)
trainer = Trainer(model, arguments, train_dataset=[dict(input_ids=row, labels=row) for row in rows])
"""


@pytest.fixture(scope="module", autouse=True)
def libraries():
    load("transformers.trainer", "transformers.models.gpt2.modeling_gpt2")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_trainer(notebook):
    report = twice(notebook, TINY + trainer(), TRAIN, holders=HOLDERS)
    assert (report.ending, report.steps, report.leak) == ("finished", 4, None)
    assert report.activations[0].module.startswith("transformer.h.")
    assert report.peak < 0.5 * without_checkpointing(notebook, TINY + trainer(), TRAIN).peak


def test_trainer_with_accumulation_counts_updates(notebook):
    report = twice(notebook, TINY + trainer(gradient_accumulation_steps=2), TRAIN, holders=HOLDERS)
    assert report.steps == notebook["trainer"].state.global_step == 2
    assert report.spared


def test_max_steps_stops_a_trainer_where_a_callback_would(notebook):
    plain = """
    from transformers import TrainerCallback
    class StopAtTwo(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2
    trainer.add_callback(StopAtTwo())
    trainer.train();
    """
    report = twice(
        notebook, TINY + trainer(), "trainer.train();", "--max-steps 2", holders=HOLDERS, plain=plain
    )
    assert (report.ending, report.steps, notebook["trainer"].state.global_step) == ("stopped", 2, 2)


def test_running_out_of_memory_in_a_trainer_that_has_updated_is_refused_by_name(notebook):
    growing = """
trainer.args.remove_unused_columns = False
def collate(items):
    log.append(1)
    tokens = torch.stack([item["input_ids"] for item in items]).repeat(64 if len(log) > 2 else 1, 1)
    return dict(input_ids=tokens, labels=tokens)
trainer.data_collator = collate
"""
    notebook.run(PRELUDE + TINY + trainer() + growing)
    limit = notebook.run("import torchdebug\ntorchdebug.memory_report().devices[-1].allocated").value + 2**24
    cell = notebook.attempt(f"%%train_step -o report --host-limit 0 --limit {limit}\ntrainer.train()")
    assert isinstance(cell.error, notebook["torch"].OutOfMemoryError)
    report = notebook["report"]
    assert report.ending == "failed" and report.steps == notebook["trainer"].state.global_step == 2
    [decision] = report.decisions
    assert (decision.step, decision.retried) == (3, False)
    assert "trainer.train()" in str(decision) and str(decision) in cell.text


ACCELERATE = """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
loader = torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True)
model, opt, loader, scheduler = accelerator.prepare(model, opt, loader, scheduler)
"""
ACCELERATED_LOOP = """
for batch in loader:
    with accelerator.accumulate(model):
        loss = model(batch, labels=batch).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        scheduler.step()
        opt.zero_grad()
    log.append(loss.item())
"""


def test_a_loop_under_accelerate(notebook):
    report = twice(notebook, TINY + ACCELERATE, ACCELERATED_LOOP, holders=("model", "opt", "scheduler"))
    assert (report.steps, report.notes, report.decisions) == (2, (), ())
    assert report.spared


@pytest.mark.parametrize("turn", [2, 3])
def test_a_loop_under_accelerate_recovers_in_either_half_of_an_accumulation(notebook, turn):
    fail_once = f"""
import os
def fail_once(*_):
    if len(log) == {turn} and os.path.exists("pressure"):
        os.remove("pressure")
        torch.empty(1 << 50)
model.transformer.h[2].register_forward_hook(fail_once)
"""
    report = twice(
        notebook,
        TINY + ACCELERATE + fail_once,
        "open('pressure', 'w').close()" + ACCELERATED_LOOP,
        "--retries 3",
        holders=("model", "opt", "scheduler"),
        plain=ACCELERATED_LOOP,
    )
    [decision] = report.decisions
    assert (report.steps, decision.step, decision.module) == (2, 2, "transformer.h.2")
    assert decision.outcome.startswith("succeeded")


@pytest.mark.download
@pytest.mark.parametrize("adapter", ["", LORA], ids=["all weights", "LoRA"])
def test_fine_tuning_distilgpt2(notebook, adapter):
    if adapter:
        load("peft")
    setup = PRETRAINED + adapter + trainer(batch=2)
    report = twice(notebook, setup, TRAIN, holders=HOLDERS)
    assert (report.steps, report.leak) == (2, None)
    assert report.spared > 120 * 2**20
    unsaved = without_checkpointing(notebook, setup, TRAIN)
    assert report.phases[0].allocated < unsaved.phases[0].allocated - 0.9 * report.spared
    # With all the weights in training, the peak is in AdamW's update.
    assert report.peak <= unsaved.peak - (report.spared / 2 if adapter else 0)


@pytest.mark.download
@pytest.mark.parametrize("reentrant", [False, True])
def test_fine_tuning_distilgpt2_with_its_own_checkpointing(notebook, reentrant):
    own = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    report = twice(notebook, PRETRAINED + trainer(batch=2, **own), TRAIN, holders=HOLDERS)
    assert report.steps == 2
    assert not has_note(report, "leaves little for ours to save")  # The loss still goes by chunks.

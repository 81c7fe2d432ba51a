"""Fine-tuning pretrained models under Trainer draws no finding about the numbers, unless there is a fault."""

import pydoc_data.topics

import pytest
import torch

from tests.real_work.twice import has_note, load
from torchdebug import TrainingRun

pytestmark = pytest.mark.download

GPT2 = "distilbert/distilgpt2"
BERT = "sentence-transformers/all-MiniLM-L6-v2"
T5 = "google-t5/t5-small"


def rows_for(name):
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(name)(pydoc_data.topics.topics["assignment"]).input_ids
    return torch.tensor(ids[:1024]).view(-1, 16)


def language_model(**options):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(GPT2, **options)
    return model, [{"input_ids": row, "labels": row} for row in rows_for(GPT2)]


def lora():
    load("peft")
    from peft import LoraConfig, get_peft_model

    model, rows = language_model()
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)), rows


def classifier():
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(BERT)
    return model, [{"input_ids": row, "labels": row[0] % 2} for row in rows_for(BERT)]


def translator():
    from transformers import AutoModelForSeq2SeqLM

    model = AutoModelForSeq2SeqLM.from_pretrained(T5)
    return model, [{"input_ids": row[:8], "labels": row[8:]} for row in rows_for(T5)]


def fine_tune(build, folder, seed=0, **arguments):
    load("transformers.trainer")
    from transformers import Trainer, TrainingArguments

    torch.manual_seed(seed)
    model, rows = build()
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(folder, seed=seed, **quiet, **arguments)
    with TrainingRun(checkpoint="off", reset="never") as run:
        Trainer(model, arguments, train_dataset=rows).train()
    assert not has_note(run.report, "was dropped")
    return run.report


@pytest.mark.parametrize(("seed", "warmup"), [(0, 0), (1, 8)])
@pytest.mark.parametrize(
    ("build", "rate", "steps", "batch"),
    [
        (language_model, 5e-5, 10, 2),
        (lora, 1e-3, 20, 2),
        (classifier, 5e-5, 30, 4),
        (translator, 3e-4, 10, 2),
    ],
)
def test_a_healthy_fine_tune_draws_no_finding(tmp_path, build, rate, steps, batch, seed, warmup):
    arguments = {"learning_rate": rate, "max_steps": steps, "per_device_train_batch_size": batch}
    report = fine_tune(build, tmp_path, seed, warmup_steps=warmup, **arguments)
    assert report.findings == ()
    last = [row for row in report.layers if row["step"] == steps and row["grad_norm"] is not None]
    assert len(last) >= 12 and all(row["update_ratio"] is not None for row in last)
    assert sum(bool(row["std"]) for row in last) >= 0.9 * len(last)


@pytest.mark.parametrize(
    ("dtype", "kind"), [(torch.bfloat16, "rounded_updates"), (torch.float16, "float16_adam")]
)
def test_half_precision_weights_are_found(tmp_path, dtype, kind):
    arguments = {"learning_rate": 2e-5, "max_steps": 5, "per_device_train_batch_size": 1}
    report = fine_tune(
        lambda: language_model(dtype=dtype), tmp_path, lr_scheduler_type="constant", **arguments
    )
    assert [finding.kind for finding in report.findings] == [kind]

"""The manual's examples run as they are written, and its samples of output are what the product prints.

- A `python` block is run as a cell. An `output` block right after it holds lines that the cell must print.
- A `text` block is a sample that no cell on the page prints. `SAMPLES` must have a hidden cell that does.
- Code that is not to be run goes in an `ipython` or `py` block.

Sizes and times are not compared, nor are the numbers of cells, or of lines and frames in torch.
"""

import re
from pathlib import Path

import pytest
import torch

from torchdebug.notebook.pause_magic import RunPaused
from torchdebug.notebook.train_magic import PARSER

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```(?:\n\n```output\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


TEXT = re.compile(r"^ *```text\n(.*?)^ *```", re.DOTALL | re.MULTILINE)

# For the first words of each `text` block, a cell that prints it. `torch` and `nn` are imported.
SAMPLES = {
    "Step 2: out of memory in backward": """
        %%train_step --limit 19MiB --checkpoint off
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
        optimizer = torch.optim.Adam(model.parameters())
        for rows in (8, 512):
            model(torch.ones(rows, 512)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """,
    "Leak: memory on cpu": """
        %%train_step --limit 128MiB
        model = nn.Linear(8, 1000)
        optimizer = torch.optim.SGD(model.parameters())
        history = {"train": []}
        for _ in range(40):
            history["train"].append(model(torch.ones(256, 8)))
            history["train"][-1].mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    """,
}
# These take a simulated card or several ranks, so a long test compares them: `test_the_readmes_fine_tune`,
# and `test_the_manuals_sample` in tests/training/test_distributed.py.
IN_LONG_TESTS = ("OutOfMemoryError: CUDA", "6 steps on cuda:0", "PeerFailedError: rank 1")


def samples_in(page):
    return TEXT.findall(page.read_text("utf-8"))


def lines_missing(sample, printed):
    return [line for line in sample.splitlines() if wording(line) not in wording(printed)]


def wording(text):
    """The text without its line breaks and its measurements, which vary between machines."""
    text = re.sub(r"(?m)^(The peak is in .*?): .*", r"\1", text)  # The kinds come in order of size.
    text = re.sub(r"(In\[|torch\.[\w.]+, line |full at step )[\d,]+", r"\1#", text)
    text = re.sub(r"(Loss|gradient norm) [\d.]*\d", r"\1 #", text)
    text = re.sub(r"\d+ frames in torch", "# frames in torch", text)
    text = text.replace("addmm: mat1", "mat1")  # Torch 2.16 names the operator.
    return " ".join(
        re.sub(r"\d[\d.,]* ([KMG]iB|B|s)\b|((?<=about )|(?<=at least ))\d[\d,]*", "#", text).split()
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_examples(notebook, page, tmp_path, monkeypatch):
    """Each `python` block is a cell, which must print the lines of an `output` block that follows it."""
    monkeypatch.chdir(tmp_path)
    for source, output in EXAMPLE.findall(page.read_text("utf-8")):
        cell = notebook.attempt(source)
        has_failed = cell.error is not None and not isinstance(cell.error, RunPaused)
        assert has_failed == ("# fails" in source.splitlines()[:2]), source + cell.text
        assert lines_missing(output, cell.text) == [], cell.text


@pytest.mark.parametrize(
    "sample", [sample for page in PAGES for sample in samples_in(page)], ids=lambda sample: sample[:24]
)
def test_samples(notebook, sample):
    starts = [start for start in (*SAMPLES, *IN_LONG_TESTS) if sample.startswith(start)]
    assert starts, "Nothing checks this `text` block. See the top of this file."
    if starts[0] in SAMPLES:
        notebook.run("import torch; from torch import nn")
        printed = notebook.attempt(SAMPLES[starts[0]]).text
        assert lines_missing(sample, printed) == [], printed


def test_only_measurements_may_differ():
    printed = "Step 2: out of memory in backward (wanted 1.00 MiB)"
    assert not lines_missing("Step 2: out of memory in backward (wanted 148 MiB)", printed)
    assert lines_missing("Step 2: out of memory in forward (wanted 1.00 MiB)", printed)


@pytest.mark.long
@pytest.mark.cuda(memory="15GiB", devices=1, simulated=True)
def test_the_readmes_fine_tune(notebook):
    from benchmarks.real_sizes import llama

    load, cell, *_ = re.findall(r"(?ms)^```ipython\n(.*?)^```", PAGES[0].read_text("utf-8"))
    before, after = samples_in(PAGES[0])
    with torch.device("cuda"):
        model, ids, _ = llama(8)
    optimizer = torch.optim.AdamW(each for each in model.train().parameters() if each.requires_grad)
    notebook.shell.user_ns.update(model=model, optimizer=optimizer, loader=[ids] * 6)
    notebook.run(load)
    assert before.partition(" ...")[0] in notebook.attempt(cell.partition("\n")[2]).text
    # The simulated card's values are stale bytes, in which the checks may find a NaN.
    text = notebook.run(cell.replace("%%train_step", "%%train_step --no-checks")).text
    assert wording(after) in wording(text)
    assert gibibytes(text[text.index("6 steps") :]) == pytest.approx(gibibytes(after), rel=0.03)


def gibibytes(text):
    return [float(size) for size in re.findall(r"([\d.]+) GiB", text)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_reference_lists_every_option():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    assert [flag for flag in PARSER.flags if f"`{flag}" not in reference] == ["-h", "--help"]


@pytest.mark.long
@pytest.mark.cuda(memory="15GiB", devices=1, simulated=True)
def test_a_3b_fine_tune_under_trainer(notebook, tmp_path, monkeypatch):
    """With LoRA and the model's own gradient checkpointing, as a Colab notebook has it."""
    monkeypatch.chdir(tmp_path)
    notebook.run("""
        import peft, torch, transformers as hf
        config = hf.LlamaConfig(
            vocab_size=128256, hidden_size=3072, intermediate_size=8192, num_hidden_layers=28,
            num_attention_heads=24, num_key_value_heads=8, tie_word_embeddings=True, use_cache=False,
        )
        with torch.device("cuda"):
            model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        ids = torch.zeros(1024, dtype=torch.long)
        arguments = hf.TrainingArguments(
            "out", report_to=[], save_strategy="no", max_steps=3, per_device_train_batch_size=8,
            gradient_checkpointing=True, remove_unused_columns=False,
        )
        trainer = hf.Trainer(model, arguments, train_dataset=[dict(input_ids=ids, labels=ids)] * 24)
    """)
    assert isinstance(notebook.attempt("trainer.train()").error, torch.OutOfMemoryError)
    notebook.run("%%train_step -o report\ntrainer.train()")
    assert notebook["report"].steps == 3 and not notebook["report"].moved

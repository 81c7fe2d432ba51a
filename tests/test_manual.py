"""The manual's examples and the notebooks run as they are written."""

import re
from pathlib import Path

import nbformat
import pytest

from notebooks.run import execute, text_of
from torchdebug.notebook.train_options import PARSER

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)

SHOWN = {
    "quickstart": ["120 steps in 3 epochs", "(Embedding.forward) positions", "(79, 64)"],
    "survive_out_of_memory": [
        "retry with more checkpointing: succeeded",
        "give up",
        "retry the epoch",
        "True",
    ],
    "debug_a_shape_bug": ["Module call stack:", "Tensors"],
    "my_loss_is_not_going_down": ["`model.head` gets gradients", "applies softmax again", "findings: 0"],
    "hunt_a_leak": ["Leak: memory on", "history['train']"],
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_examples(notebook, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source in EXAMPLE.findall(page.read_text("utf-8")):
        cell = notebook.attempt(source)
        assert (cell.error is not None) == ("# fails" in source.splitlines()[:2]), source + cell.text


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
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks(path):
    saved, executed = nbformat.read(path, as_version=4), execute(path)
    for document in (saved, executed):
        text = text_of(document)
        assert [words for words in SHOWN[path.stem] if words not in text] == []
        assert "False" not in text.splitlines()
    losses = [float(loss) for loss in re.findall(r"^epoch \d: loss (\S+)", text, re.MULTILINE)]
    assert path.stem != "quickstart" or losses[-1] < losses[0] - 0.5

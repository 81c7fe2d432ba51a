"""The notebooks run as they are written, and their saved outputs show what their text says."""

import copy
import re
from pathlib import Path

import nbformat
import pytest

from notebooks.run import execute, text_of

FOLDER = Path(__file__).parent.parent / "notebooks"

SHOWN = {
    "quickstart": [
        "30 steps in 3 epochs",
        "without torchdebug",
        "same weights: True",
        "(Embedding.forward) positions",
        "(79, 64)",
    ],
    "my_model_does_not_fit": [
        "OutOfMemoryError",
        "3 steps on cpu",
        "without torchdebug",
        "largest batch: about",
        "to the host and went on",
        "leaner optimizer",
    ],
    "pause_a_run": [
        "The output of body.",
        "Paused in step",
        "Changed while paused: the learning rate",
        "200 steps on cpu",
    ],
    "my_cell_crashed": [
        "got 512 features from head.0",
        "(392, torch.Size([32, 512]))",
        "32 x 32: loss 0.0",
        "`history` in train_and_score()",
        "the last traceback",
        "Released the failed cell's frames",
        "after 100 steps",
    ],
    "my_loss_is_not_going_down": [
        "`head` gets gradients",
        "applies softmax again",
        "findings: 0",
        "vanishes with depth",
        "sample 777",
    ],
}


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def check(name, notebook):
    text = text_of(notebook)
    assert [words for words in SHOWN[name] if words not in text] == []
    for cell in notebook.cells:
        has_failed = any(output.output_type == "error" for output in cell.get("outputs", ()))
        assert has_failed == ("raises-exception" in cell.metadata.get("tags", ())), cell.source
    if name == "quickstart":
        losses = [float(loss) for loss in re.findall(r"^epoch \d: loss (\S+)", text, re.MULTILINE)]
        assert losses[-1] < losses[0] - 0.5
        plain, checkpointed = map(int, re.findall(r"^peak with.*: (\d+) MiB", text, re.MULTILINE)[:2])
        assert checkpointed < plain / 2
    if name == "my_model_does_not_fit":
        assert int(re.search(r"largest batch: about (\d+)", text)[1]) > 16


@pytest.mark.parametrize("name", SHOWN)
def test_saved_outputs(name):
    saved = read(name)
    check(name, saved)
    assert not re.search(r"site-packages|/tmp/|https?://", text_of(saved))
    for cell in saved.cells:
        for link in re.findall(r"\]\(([^)#]+)", cell.source) if cell.cell_type == "markdown" else ():
            assert (FOLDER / link).exists(), link


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=pytest.mark.download if name == "my_model_does_not_fit" else pytest.mark.long
        )
        for name in SHOWN
    ],
)
def test_notebooks(name):
    """Each cell is run twice in a row, as a reader may do, unless that would take the run elsewhere."""
    notebook = read(name)
    if name != "pause_a_run":
        notebook.cells = [copy.deepcopy(cell) for cell in notebook.cells for _ in range(2)]
    check(name, execute(notebook))

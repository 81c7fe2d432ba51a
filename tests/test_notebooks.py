"""The notebooks run as they are written, and their saved outputs show what their text says."""

import re
from pathlib import Path

import nbformat
import pytest

from notebooks.run import execute, text_of

ROOT = Path(__file__).parent.parent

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

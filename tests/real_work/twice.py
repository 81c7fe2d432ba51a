"""Run a cell without `%%train_step` and with it, and require the same outcome bit for bit."""

import gc
import hashlib
import textwrap

import pytest
import torch

from tests.training.faults import frozen

PRELUDE = """
import torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
log = []
"""


def load(*modules):
    """Import libraries, or skip. Their objects are hidden from the collector, which each run calls."""
    for module in modules:
        pytest.importorskip(module)
    gc.collect()
    gc.freeze()


def twice(notebook, setup, cell, options="", *, holders=("model", "opt"), plain=None):
    """Return the run's report. `holders` are expressions for whatever has a `state_dict`.

    `plain` is the cell to compare with, where it is not simply `cell`.
    """
    cell = textwrap.dedent(cell).lstrip("\n")
    expected = outcome(notebook, setup, plain or cell, holders)
    assert outcome(notebook, setup, f"%%train_step -o report {options}\n{cell}", holders) == expected
    assert notebook["report"].findings == () and not has_note(notebook["report"], "was dropped")
    return notebook["report"]


def outcome(notebook, setup, cell, holders=("model", "opt")):
    notebook.run(PRELUDE + textwrap.dedent(setup))
    untrained = digests(notebook.shell.ev(holders[0]).state_dict())
    ran = notebook.run(cell)
    state = {holder: digests(notebook.shell.ev(holder).state_dict()) for holder in holders}
    assert state[holders[0]] != untrained

    return state, frozen(ran.value), frozen(notebook["log"]), digests(torch.get_rng_state())


def digests(value):
    """A real model's state is too large to keep twice, and to print when it differs."""
    if isinstance(value, torch.Tensor):
        data = value.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
        return hashlib.sha1(data).hexdigest()
    if isinstance(value, dict):
        return {key: digests(item) for key, item in value.items()}
    return [digests(item) for item in value] if isinstance(value, list | tuple) else value


def without_checkpointing(notebook, setup, cell):
    """The report of the same run with `--checkpoint off`."""
    notebook.run(PRELUDE + textwrap.dedent(setup))
    notebook.run(f"%%train_step -o unsaved --checkpoint off --max-steps 2\n{textwrap.dedent(cell)}")
    return notebook["unsaved"]


def has_note(report, words):
    return any(words in note for note in report.notes)

"""An out-of-memory error at a random operation of a random step: bit-identical, or refused with a reason."""

import os
import random

import pytest
import torch

from tests.training.faults import LOOPS, SETUP, FailAt, state_of

FAULTS = int(os.environ.get("TORCHDEBUG_FAULTS", 5))
# These update weights before their last forward, so without a snapshot much of each has to be refused.
UPDATING_EARLY = ("two optimizers", "epochs")


@pytest.mark.parametrize("options", ["--retries 3", "--checkpoint fit --snapshot step"])
@pytest.mark.parametrize("name", LOOPS)
def test_bit_identical_or_refused(notebook, name, options):
    notebook.run(SETUP)
    notebook.run(LOOPS[name])
    expected = state_of(notebook)
    cell = f"%%train_step --reset never -o report {options}\n{LOOPS[name]}"
    notebook.run(SETUP)
    with FailAt() as counter:
        notebook.run(cell)
    assert state_of(notebook) == expected

    recovered = 0
    for number in random.Random(name + options).sample(range(1, counter.count), FAULTS):
        notebook.run(SETUP)
        with FailAt(number):
            result = notebook.attempt(cell)
        decisions = notebook["report"].decisions
        if result.error is None:
            assert state_of(notebook) == expected, (number, result.text)
            recovered += 1
        else:
            assert isinstance(result.error, torch.OutOfMemoryError), (number, result.text)
            refusal = next(each for each in decisions[-1].conditions if not each.holds)
            assert refusal.reason and refusal.reason in result.text
            assert "--snapshot" not in options or "outside the training step" in refusal.reason, (
                number,
                result.text,
            )
            assert name in UPDATING_EARLY or decisions[-1].phase not in ("forward", "backward"), result.text
    assert recovered > FAULTS / 2 or "--snapshot" not in options

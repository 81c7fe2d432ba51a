"""An out-of-memory error at a random operation of a random step: bit-identical, or refused with a reason."""

import os
import random

import pytest
import torch

from tests.training.faults import LOOPS, SETUP, FailAt, state_of

FAULTS = int(os.environ.get("TORCHDEBUG_FAULTS", 3))
IN_FIRST_FORWARD = 12
# These update weights before their last forward, so without a snapshot much of each has to be refused.
UPDATING_EARLY = ("two optimizers", "epochs")
CASES = [(name, "--retries 3") for name in LOOPS]
CASES += [(name, "--checkpoint fit --snapshot step") for name in ("two optimizers", "by hand")]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_bit_identical_or_refused(notebook, name, options):
    notebook.run(SETUP)
    notebook.run(LOOPS[name])
    expected = state_of(notebook)
    cell = f"%%train_step --reset never --no-checks -o report {options}\n{LOOPS[name]}"
    notebook.run(SETUP)
    with FailAt() as counter:
        notebook.run(cell)
    assert state_of(notebook) == expected

    drawn = random.Random(name + options).sample(range(1, counter.count), FAULTS - 1)
    for number in (IN_FIRST_FORWARD, *drawn):
        notebook.run(SETUP)
        with FailAt(number):
            result = notebook.attempt(cell)
        decisions = notebook["report"].decisions
        if result.error is None:
            assert state_of(notebook) == expected, (number, result.text)
            assert decisions, (number, result.text)
        else:
            assert number != IN_FIRST_FORWARD, result.text
            assert isinstance(result.error, torch.OutOfMemoryError), (number, result.text)
            refusal = next(each for each in decisions[-1].conditions if not each.holds)
            assert refusal.reason and refusal.reason in result.text
            assert "--snapshot" not in options or "outside the training step" in refusal.reason, (
                number,
                result.text,
            )
            assert name in UPDATING_EARLY or decisions[-1].phase not in ("forward", "backward"), result.text

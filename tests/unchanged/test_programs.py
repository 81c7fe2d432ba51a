"""By default a cell gives the same values, errors and live objects as without us, in no more memory."""

import gc
import textwrap
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.optim import Optimizer

from benchmarks.peak import peak_of
from tests.training.faults import frozen
from tests.unchanged.programs import PROGRAMS, SETUP
from torchdebug._torch_private.storages import gradient_of
from torchdebug._util.sizes import KIB

pytestmark = pytest.mark.filterwarnings("ignore")


@dataclass
class Outcome:
    error: str
    values: list
    live: list
    peak: int


def live_objects():
    """How many modules, optimizers and trained weights there are, in the middle of the cell."""
    gc.collect()
    objects = gc.get_objects()
    counts = [sum(issubclass(type(each), kind) for each in objects) for kind in (nn.Module, Optimizer)]
    return [*counts, sum(type(each) is nn.Parameter and gradient_of(each) is not None for each in objects)]


def run(notebook, name, steps, magic):
    notebook.shell.reset()
    notebook.shell.user_ns["live_objects"] = live_objects
    before = live_objects()
    source = f"{magic}\ntrain({steps})\n{textwrap.dedent(PROGRAMS[name])}\ntrain(2)\nlive = live_objects()"
    cells = []

    def execute():
        notebook.run(SETUP)
        cells.append(notebook.attempt(source))

    if "profiler" in name:  # Only one can run at a time.
        execute()
    peak = 0 if cells else peak_of(execute)
    error, text = cells[0].error, cells[0].text
    assert (error is not None) == name.startswith("fails"), text
    values = frozen([notebook["result"], notebook["model"].state_dict(), torch.get_rng_state()])
    live = [] if error else [now - earlier for now, earlier in zip(notebook["live"], before, strict=True)]
    return Outcome(repr(error).partition("Hint:")[0], values, live, peak)


# Our dispatch modes are active in the first steps, and most of them are gone in later ones.
@pytest.mark.parametrize("steps", [1, pytest.param(6, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_as_without_the_magic(notebook, name, steps):
    if "jit." in PROGRAMS[name] and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    plain = run(notebook, name, steps, "")
    ours = run(notebook, name, steps, "%%train_step")
    assert ours.error == plain.error
    assert ours.values == plain.values
    assert all(one <= other for one, other in zip(ours.live, plain.live, strict=True)), (
        ours.live,
        plain.live,
    )
    assert ours.peak <= plain.peak + 64 * KIB

"""The user's code runs once unless an option asks for more, and a decision to give up names that option."""

import gc
import weakref

import pytest
import torch

import torchdebug
from tests.training.faults import LOOPS, SETUP

FAIL_ONCE = "model.register_forward_hook(failing_at(3))"


def attempt(notebook, options, loop="plain"):
    notebook.run(SETUP + FAIL_ONCE)
    return notebook.attempt(f"%%train_step {options}\n{LOOPS[loop]}")


@pytest.mark.parametrize("options", ["", "--check-finite", "--trace", "--checkpoint fit --limit 4GiB"])
def test_nothing_runs_twice(notebook, options):
    cell = attempt(notebook, options)
    assert isinstance(cell.error, torch.OutOfMemoryError) and notebook["next_call"]() == 4
    assert "no   a retry was asked for (--retries 3 would" in cell.text


@pytest.mark.parametrize("options", ["--retries 1", "--split", "--snapshot step", "--snapshot-dir {folder}"])
def test_these_options_ask_for_reruns(notebook, options, tmp_path):
    notebook.shell.user_ns["folder"] = tmp_path
    assert attempt(notebook, options).error is None and notebook["next_call"]() == 6


def test_retries_are_not_offered_where_they_could_not_help(notebook):
    notebook.run(SETUP + FAIL_ONCE)
    text = notebook.attempt("%%train_step\ntrain(data)").text
    assert "--snapshot epoch" in text and "--retries" not in text
    text = notebook.attempt(
        f"%%train_step\n{LOOPS['plain']}".replace("seen +=", "torch.empty(1 << 50); seen +=")
    ).text
    assert "--split allows it" in text and "--retries" not in text


def test_a_model_that_the_cell_builds_is_named_by_its_variable(notebook):
    notebook.run(SETUP + "import asyncio; no_dict = asyncio.Future.__new__(asyncio.Future)")
    cell = "no_dict; net = nn.Sequential(block(), block())\nnet(torch.ones(4, 16)).sum().backward()"
    notebook.run(f"%%train_step -o report --modules 'net.1'\n{cell}")
    assert notebook["report"].activations[0].module.startswith("net.")


def test_a_training_run_keeps_no_model_alive():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters())
    weight = weakref.ref(model[0].weight)
    with torchdebug.TrainingRun(model, optimizer):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        del model, optimizer
        gc.collect()
        assert weight() is None

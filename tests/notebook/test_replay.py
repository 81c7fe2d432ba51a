import pytest

from tests.notebook.test_train_step import both_ways
from tests.training.faults import LOOPS, SETUP, state_of


def test_check_finite_stops_before_the_update_and_replay_finds_the_operation(notebook):
    notebook.run(
        SETUP
        + "data[2][0][0, 0] = -1.0\ndata = [(x.abs() if i != 2 else x, y) for i, (x, y) in enumerate(data)]"
    )
    loop = """for x, y in data:
    log.append(1)
    opt.zero_grad()
    F.cross_entropy(model(x.log()), y).backward()
    opt.step()"""
    failed = notebook.attempt(f"%%train_step --check-finite\n{loop}")
    assert isinstance(failed.error, FloatingPointError)
    assert "already in the input of Sequential" in failed.text and "%replay" not in failed.text
    assert all(parameter.isfinite().all() for parameter in notebook["model"].parameters())
    replayed = notebook.attempt("%replay")
    assert isinstance(replayed.error, FloatingPointError)
    assert "Replaying step 3" in replayed.text and "The first NaN came from log" in replayed.text
    assert len(notebook["log"]) == 3
    assert "`%replay`" not in replayed.text


def test_replay_is_offered_for_a_nan_that_is_not_explained(notebook):
    notebook.run(SETUP)
    loop = STEP.replace("opt.step()", "model[0].weight.grad.div_(0)\n    opt.step()")
    assert "`%replay` rolls this step back" in notebook.attempt(f"%%train_step --check-finite\n{loop}").text


def test_check_finite_leaves_skipped_steps_to_the_scaler(notebook):
    cell = "scaler = torch.amp.GradScaler('cpu', init_scale=3e38)\n" + LOOPS["autocast and scaler"].replace(
        "log.append", ""
    )
    assert both_ways(notebook, cell, "--check-finite").steps == 4


STEP = "for x, y in data:\n    opt.zero_grad()\n    F.cross_entropy(model(x), y).backward()\n    opt.step()"
POISONED = SETUP + "data[2][0][0, 0] = torch.nan"


def test_replay_does_not_blame_the_last_batch_of_an_accumulation(notebook):
    notebook.run(POISONED)
    failed = notebook.attempt(f"%%train_step --check-finite\n{LOOPS['accumulation']}")
    assert isinstance(failed.error, FloatingPointError) and "%replay" not in failed.text
    text = notebook.attempt("%replay").text
    assert "adds to earlier gradients" in text and "--trace" in text and "Replaying" not in text


@pytest.mark.parametrize(
    "later",
    [
        "%%train_step\ntrain(data[:2])",
        "model[0].weight.data.zero_()",
        "opt.param_groups[0]['lr'] = 1.0",
        "x = x.nan_to_num()",
        "torch.manual_seed(1)",
    ],
)
def test_replay_refuses_to_undo_later_work(notebook, later):
    notebook.run(POISONED)
    notebook.attempt(f"%%train_step --check-finite --snapshot step\n{STEP}")
    notebook.run(later)
    expected = state_of(notebook)
    assert "has changed since the step failed" in notebook.attempt("%replay").text
    assert state_of(notebook) == expected


def test_looking_around_does_not_prevent_a_replay(notebook):
    notebook.run(POISONED)
    notebook.attempt(f"%%train_step --check-finite\n{STEP}")
    notebook.run("worst = x.max(); print(model[0].weight.grad.norm())")
    assert "Replaying step 3" in notebook.attempt("%replay").text


def test_replay_is_not_offered_where_it_would_be_refused(notebook):
    notebook.run(SETUP)
    failed = notebook.attempt(f"%%train_step\n{LOOPS['plain']}    loss.backward()")
    assert "second time" in failed.text and "%replay" not in failed.text


def test_replay_says_why_it_cannot(notebook):
    assert "there is no failed step" in notebook.attempt("%replay").text
    notebook.run(SETUP)
    notebook.attempt(f"%%train_step\n{LOOPS['plain']}    1 / 0")
    assert "--snapshot step" in notebook.attempt("%replay").text


@pytest.mark.parametrize("option", ["--retries 3", "--snapshot step"])
def test_replay_without_a_savepoint_names_the_option_that_makes_one(notebook, option):
    notebook.run(SETUP)
    before, after = ("1 / 0", "") if option == "--retries 3" else ("", "1 / 0")
    loop = f"for x, y in data:\n    model(x).sum().backward()\n    {before}\n    opt.step()\n    {after}"
    notebook.attempt(f"%%train_step\n{loop}")
    assert f"Run the cell again with {option}" in notebook.attempt("%replay").text
    notebook.run("opt.zero_grad()")
    notebook.attempt(f"%%train_step {option}\n{loop}")
    assert "Replaying step 1" in notebook.attempt("%replay").text

"""An unchanged script, under `%run` in a training cell."""

import pytest

SCRIPT = """
import sys, torch
from torch import nn
model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(5):
    optimizer.zero_grad()
    loss = model(torch.ones(4, 8)).square().mean()
    if step == 3 and sys.argv[1:]:
        exec(" ".join(sys.argv[1:]))
    loss.backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    (tmp_path / "my_training.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize(
    ("statement", "ending"),
    [
        ("1/0", "failed"),
        ("sys.exit(1)", "failed"),
        ("raise KeyboardInterrupt", "interrupted"),
        ("sys.exit()", "finished"),
    ],
)
def test_the_report_says_how_the_script_ended_and_its_variables_stay(notebook, statement, ending):
    notebook.run(f"%%train_step -o report\n%run my_training.py {statement}")
    assert (notebook["report"].ending, notebook["report"].steps, notebook["step"]) == (ending, 3, 3)


def test_a_module_that_fails_is_reported_too(notebook):
    notebook.run("%%train_step -o report\n%run -m my_training 1/0")
    assert notebook["report"].ending == "failed"


def test_a_script_that_ran_out_of_memory_is_not_told_that_there_is_room(notebook):
    text = notebook.run("%%train_step\n%run my_training.py torch.empty(2**50)").text
    assert "%run caught it" in text and "not under" not in text
    assert "(failed)" in text and "would fit" not in text


def test_a_failure_that_training_follows_does_not_end_the_run(notebook):
    text = notebook.run("%%train_step -o report\n%run my_training.py 1/0\n%run my_training.py").text
    assert "ZeroDivisionError" in text
    assert (notebook["report"].ending, notebook["report"].steps) == ("finished", 8)


@pytest.mark.parametrize(("option", "steps"), [("--max-steps 2", 2), ("--compare", 5)])
def test_options_that_cut_a_script_short_show_no_traceback(notebook, option, steps):
    text = notebook.run(f"%%train_step -o report {option}\n%run my_training.py").text
    assert "Traceback" not in text
    assert notebook["report"].steps == steps and len(notebook["model"]) == 2

"""Typing mistakes, interrupts and other libraries do no harm."""

import sys

import pytest
import torch

import torchdebug
from torchdebug.memory.tracker import TrackingMeter
from torchdebug.notebook import release

MODEL = "import contextlib, torch\nmodel = torch.nn.Sequential(torch.nn.Linear(2, 2))"


@pytest.mark.parametrize("typo", ["%memory --relase", "%%debug_shell 3", "%replay now", "%memroy"])
def test_a_mistyped_magic_keeps_the_last_error(notebook, typo):
    error = notebook.attempt("1 / 0").error
    assert "UsageError" in notebook.attempt(typo).text
    assert sys.last_value is error


def test_an_interrupt_during_a_release_stops_that_cell_alone(notebook, monkeypatch):
    def interrupted(*arguments, **options):
        monkeypatch.setattr(release, "_release", original)
        raise KeyboardInterrupt

    original = release._release
    notebook.attempt("import torch\n(lambda held: torch.empty(1 << 50))(torch.empty(1 << 24))")
    monkeypatch.setattr(release, "_release", interrupted)
    assert isinstance(notebook.attempt("ran = True").error, KeyboardInterrupt)
    assert notebook.run("'ran' in dir()").value is False


def test_freeing_a_counted_tensor_runs_no_python_that_could_swallow_an_interrupt():
    meter, tensor, events = TrackingMeter(), torch.ones(8), []
    meter.count(tensor.untyped_storage())
    assert meter.allocated == 32
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del tensor
    sys.setprofile(None)
    assert "call" not in events and meter.allocated == 0


def test_a_deeply_nested_cell_trains(notebook):
    notebook.run(MODEL)
    lines = [f"for i{depth} in range(1):" for depth in range(9)] + ["with contextlib.nullcontext():"] * 2
    lines.append("model(torch.ones(2)).sum().backward()")
    cell = notebook.run("%%train_step\n" + "\n".join(" " * depth + line for depth, line in enumerate(lines)))
    assert "1 step" in cell.text


def test_the_modules_hint_escapes_paths(notebook):
    notebook.run(MODEL + "\nmodel.add_module('a\\x1b[35mb', torch.nn.ReLU())")
    assert "a\\x1b[35mb" in notebook.attempt("%%train_step --modules nope\nmodel(torch.ones(2))").text


def test_a_patch_made_during_a_run_stays(monkeypatch):
    monkeypatch.setattr(torch.amp.GradScaler, "step", torch.amp.GradScaler.step)
    model = torch.nn.Linear(2, 2)
    with torchdebug.TrainingRun(model):
        inner = torch.amp.GradScaler.step
        torch.amp.GradScaler.step = lambda *arguments: inner(*arguments) or "theirs"
    assert torch.amp.GradScaler("cpu", enabled=False).step(torch.optim.SGD(model.parameters())) == "theirs"
    monkeypatch.undo()

"""Pausing in JupyterLab, with its own stop button and Run All."""

import pytest

from tests.jupyterlab import open_in_jupyterlab

pytestmark = pytest.mark.browser

CELLS = [
    """%load_ext torchdebug
import time, torch, torchdebug
def build():
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)
    return torch.nn.Sequential(*layers)
def train(model, seconds):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for x in torch.randn(120, 4, 8):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        time.sleep(seconds)
    print("trained")
plain = build()
train(plain, 0)
model = build()""",
    "%%train_step\ntrain(model, 0.2)",
    "torchdebug.paused()",
    "torchdebug.paused()['1']",
    "%debug_shell",
    "%resume 3",
    "torchdebug.paused()",
    "print('same weights:', all(map(torch.equal, plain.parameters(), model.parameters())))",
]


def paused_step(cell):
    text = cell.get_by_text("Paused in step").locator("visible=true").last.inner_text()
    return int(text.split("Paused in step ")[1].split(",")[0])


def test_stop_look_step_and_go_on(tmp_path):
    with open_in_jupyterlab(CELLS) as lab:
        stop = lab.page.locator(".jp-NotebookPanel-toolbar [data-command='notebook:interrupt-kernel']")
        lab.page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells') }")
        lab.cell(1).get_by_text("steps/s").locator("visible=true").wait_for()
        stop.click()
        step = paused_step(lab.cell(1))
        assert lab.cell(2).locator(".jp-OutputArea-output").count() == 0  # Run All has stopped.

        lab.run(2)
        lab.cell(2).get_by_role("button", name="One step").click()
        lab.cell(2).get_by_text(f"Paused in step {step + 1},").wait_for()
        for index in (3, 4, 5):
            lab.run(index)
        assert "float32[4, 8]" in lab.cell(3).inner_text()
        assert paused_step(lab.cell(5)) == step + 4
        assert lab.cell(2).get_by_role("button", name="Go on").is_disabled()

        lab.run(6)
        go_on = lab.cell(6).get_by_role("button", name="Go on")
        go_on.click()
        lab.cell(5).get_by_text("steps/s").locator("visible=true").wait_for()
        stop.click()
        assert paused_step(lab.cell(6)) > step + 4
        lab.screenshots(tmp_path, "paused")
        go_on.click()
        lab.cell(6).get_by_text("The run has ended.").wait_for()
        assert "trained" in lab.cell(6).inner_text()
        lab.run(7)
        lab.cell(7).get_by_text("same weights: True").wait_for()

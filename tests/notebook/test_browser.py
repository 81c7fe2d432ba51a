"""The live picture, in JupyterLab."""

import itertools

import pytest

from tests.jupyterlab import open_in_jupyterlab

pytestmark = pytest.mark.browser

SETUP = """
%load_ext torchdebug
import time, torch, tqdm, tqdm.auto
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def step(seconds=0.1):
    optimizer.zero_grad()
    model(torch.ones(4, 8)).square().mean().backward()
    optimizer.step()
    time.sleep(seconds)
"""
BARS = "%%train_step\nfor epoch in range(2):\n    for _ in {}(range(15)):\n        step()"
CELLS = {
    "setup": SETUP,
    "moving": "%%train_step\nfor _ in range(150):\n    step()",
    "text bars": BARS.format("tqdm.tqdm"),
    "widget bars": BARS.format("tqdm.auto.tqdm"),
    # What Colab's output.clear() sends.
    "cleared": """%%train_step
shell = get_ipython()
for _ in range(3):
    step()
    shell.kernel.session.send(shell.kernel.iopub_socket, "clear_output", {"wait": False}, shell.parent_header)
""",
}
RECORD_PICTURES = """
window.pictures = new Map()
setInterval(() => {
    const source = document.querySelector(".jp-OutputArea img")?.src
    if (source && !pictures.has(source)) pictures.set(source, performance.now() / 1000)
}, 50)
"""


@pytest.fixture(scope="module")
def lab():
    with open_in_jupyterlab(list(CELLS.values())) as lab:
        lab.run(0)
        yield lab


def run(lab, name):
    lab.run(index := list(CELLS).index(name))
    lab.cell(index).get_by_text("steps", exact=False).locator("visible=true").last.wait_for()
    lab.cell(index).locator(".jp-OutputArea img").wait_for()
    return lab.cell(index).locator(".jp-OutputArea")


def test_the_picture_keeps_moving(lab):
    lab.page.evaluate(RECORD_PICTURES)
    run(lab, "moving")
    times = lab.page.evaluate("[...pictures.values()]")
    gaps = sorted(later - earlier for earlier, later in itertools.pairwise(times))
    assert len(times) >= 5 and gaps[len(gaps) // 2] < 3


def test_text_bars_are_whole(lab):
    lines = [line for line in run(lab, "text bars").inner_text().splitlines() if "%|" in line]
    assert len(lines) == 2 and all(line.startswith("100%") for line in lines)


def test_the_picture_does_not_land_between_widget_bars(lab):
    output = run(lab, "widget bars")
    bars = [each.bounding_box()["y"] for each in output.locator(".widget-hprogress").all()]
    assert len(bars) == 2 and output.locator("img").bounding_box()["y"] < min(bars)


def test_the_picture_and_summary_outlive_a_cleared_output(lab):
    output = run(lab, "cleared")
    assert output.locator("img").count() == 1 and output.inner_text().count("3 steps") == 1

"""The live outputs of a run in a real kernel, when the cell clears its output."""

from tests.support import run_in_kernel, text_of

SETUP = """
import ipywidgets, torch
from IPython.display import clear_output, display
from torchdebug.notebook import live
live._TEXT_SECONDS = 0
model = torch.nn.Linear(2, 2)
shown = []
def step(number, clear):
    model(torch.ones(2)).sum().backward()
    if number == 1:
        clear()
def note(message):
    if message["msg_type"] == "display_data":
        shown.append(number)
    return message
get_ipython().display_pub.register_hook(note)
widget = ipywidgets.Output()
"""
CELL = "%%train_step\nshown.clear()\nfor number in range(5):\n    step(number, {})\nprint(shown)"


def test_the_outputs_come_back_at_once_unless_only_a_widget_was_cleared():
    *_, cleared, only_widget = run_in_kernel(
        "%load_ext torchdebug",
        SETUP + "number = None",
        CELL.format("clear_output"),
        CELL.format("widget.clear_output"),
    )
    assert "[1, 1]" in text_of(cleared) and "5 steps on cpu" in text_of(cleared)
    assert "[]" in text_of(only_widget)

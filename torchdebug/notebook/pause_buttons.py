"""Displaying `torchdebug.paused()` in a notebook, with buttons to go on and to take one step."""

from contextlib import suppress
from functools import partial
from typing import Any

import ipywidgets
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from torchdebug.notebook.pause_magic import RunPaused, paused_cells
from torchdebug.reports.html import to_html
from torchdebug.reports.parts import Text
from torchdebug.training.pausing.paused import Paused

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def display_paused(shell: InteractiveShell, paused: Paused) -> None:
    """Display the widgets, with a plain copy for a saved notebook."""
    bundle: dict[str, object] = {"text/plain": str(paused), "text/html": paused._repr_html_()}
    if paused is Paused.current and shell in paused_cells:
        box = _Controls(shell).box
        bundle[_WIDGET_VIEW] = {"version_major": 2, "version_minor": 0, "model_id": box.model_id}
    display(bundle, raw=True)


class _Controls:
    """Widgets live as long as the kernel does, so these hold nothing of the run."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._summary = ipywidgets.HTML()
        self._output = ipywidgets.Output()
        self._buttons = [
            self._button("Go on", "%resume", steps=None),
            self._button("One step", "%resume 1", steps=1),
        ]
        self.box = ipywidgets.VBox([self._summary, ipywidgets.HBox(self._buttons), self._output])
        self._show_pause()

    def _button(self, label: str, magic: str, steps: int | None) -> Any:
        button = ipywidgets.Button(description=label, tooltip=f"The same as {magic}")
        button.on_click(partial(self._resume, steps))
        return button

    def _show_pause(self) -> None:
        assert Paused.current is not None
        self._summary.value = Paused.current._repr_html_()
        self._enable(True)
        paused_cells[self._shell].on_going_on.append(partial(self._enable, False))

    def _enable(self, is_enabled: bool) -> None:
        for button in self._buttons:
            button.disabled = not is_enabled

    def _resume(self, steps: int | None, button: Any) -> None:
        if button.disabled:  # A second click was on its way already.
            return
        cell = paused_cells[self._shell]
        self._summary.value = to_html([Text("Running. The stop button pauses again.", "muted")])
        self._output.clear_output()
        # An output widget ignores updates of a display, so the picture goes on where it is.
        with self._output, cell.run.listener.in_place(), suppress(RunPaused):
            cell.resume(steps)
        if self._shell in paused_cells:
            self._show_pause()
        else:
            self._summary.value = to_html([Text("The run has ended.", "muted")])

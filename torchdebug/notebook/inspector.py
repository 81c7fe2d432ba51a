"""The post-mortem's widgets: pick a frame to see its table, and a tensor to see its plot."""

from typing import Any

import ipywidgets
from IPython.display import display

from torchdebug._util.describe import is_tensor
from torchdebug._util.text import printable
from torchdebug.notebook.pause_magic import RunPaused
from torchdebug.reports.frames import FrameInfo
from torchdebug.reports.html import to_html
from torchdebug.reports.parts import Picture, PlainReport, Text
from torchdebug.reports.tensor_plot import TensorPlot
from torchdebug.shell.helpers import plot_tensor
from torchdebug.shell.session import Session
from torchdebug.shell.tensor_list import TensorList, list_tensors

_BACK = ".."
_ROWS = 8
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_HINT = "Start a cell with %%debug_shell to run it in this frame."


class Inspector:
    """Lists of a session's frames and tensors, with the selected frame's source and variables.

    Everything is inside the widgets, because a page that was reloaded ignores updates of ordinary outputs.
    Widgets live as long as the kernel does, so they hold names and look tensors up in the session.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._is_of_a_pause = isinstance(session.error, RunPaused)
        self._opened: list[str] = []
        """The names of the rows that lead to what the list of tensors shows."""
        frames = session.stack.frames
        layout = {"flex": "1 1 26em", "width": "auto", "max_width": "34em"}
        self._frames = ipywidgets.Select(
            options=[(_label(frame), frame.number) for frame in frames],
            value=session.selected,
            rows=_ROWS,
            description="Frame",
            layout=layout,
        )
        self._tensors = ipywidgets.Select(rows=_ROWS, description="Tensor", layout=layout)
        self._stack = ipywidgets.HTML()
        self._plot = ipywidgets.HTML()
        self._table = ipywidgets.HTML()
        self._tensors.observe(self._pick_tensor, "value")
        self._list_tensors()
        lists = ipywidgets.HBox([self._frames, self._tensors], layout={"flex_flow": "row wrap"})
        self._box = ipywidgets.VBox([self._stack, lists, self._plot, self._table])
        self._frames.observe(self._pick_frame, "value")
        session.on_letting_go.append(self._let_go)

    def show(self) -> None:
        """Display the widgets, with a plain copy for a saved notebook. Earlier displays stay in step."""
        self._frames.value = self._session.selected
        report = self._draw()
        view = {"version_major": 2, "version_minor": 0, "model_id": self._box.model_id}
        display(
            {_WIDGET_VIEW: view, "text/html": to_html(report.parts()), "text/plain": str(report)}, raw=True
        )

    def _draw(self) -> PlainReport:
        stack = self._session.stack_report()
        frame = self._session.frame_report(self._session.selected)
        table = list(frame.parts())
        if not frame.released:
            table.append(Text(_HINT, "muted"))
        self._stack.value = to_html(stack.parts())
        self._table.value = to_html(table)
        return PlainReport([*stack.parts(), *table])

    def _pick_frame(self, change: Any) -> None:
        if self._session.is_closed or self._frames.value is None:
            return
        self._session.selected = self._frames.value
        self._opened.clear()
        self._list_tensors()
        self._draw()

    def _pick_tensor(self, change: Any) -> None:
        name = self._tensors.value
        if name is None:
            return
        value = next((row.value for row in self._listed().rows if row.name == name), None)
        if is_tensor(value):
            plot = plot_tensor(value, name)
            parts = [Picture(plot.png(), plot.title)] if isinstance(plot, TensorPlot) else plot.parts()
            self._plot.value = to_html(parts)
            return
        if name == _BACK:
            self._opened.pop()
        else:
            self._opened.append(name)
        self._list_tensors()

    def _list_tensors(self) -> None:
        listed = self._listed()
        options = [(printable(row.label), row.name) for row in listed.rows]
        if self._opened:
            options.insert(0, (printable(f"◂ back out of {self._opened[-1]}"), _BACK))
        # ipywidgets picks the first of new options, which must not count as a click.
        self._tensors.unobserve(self._pick_tensor, "value")
        self._tensors.options = options
        self._tensors.value = None
        self._tensors.observe(self._pick_tensor, "value")
        self._plot.value = to_html([Text(listed.note, "warning")] if listed.note else [])

    def _listed(self) -> TensorList:
        return list_tensors(self._session.variables(self._frames.value), self._opened)

    def _let_go(self) -> None:
        self._tensors.options = []
        self._tensors.disabled = True
        self._frames.disabled = self._session.is_closed
        if self._is_of_a_pause:
            sentence = "The run is no longer paused here. Run %debug_shell again at its next pause."
        elif self._session.is_closed:
            sentence = "This is no longer the last error. Run %debug_shell again for that one."
        else:
            sentence = "The tensors were released to free their memory; only descriptions remain."
        self._plot.value = to_html([Text(sentence, "muted")])


def _label(frame: FrameInfo) -> str:
    where = f", {frame.location}" if frame.module_path is None else ""
    return printable(f"{frame.number}  {frame}{where}")

"""A run's plot and summary in a notebook, updated as it goes. What is saved is a plain picture."""

import base64
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import DisplayHandle

from torchdebug._util.patching import wrapped
from torchdebug.reports.decision import Decision
from torchdebug.reports.finding import Finding
from torchdebug.reports.html import to_html
from torchdebug.reports.painter import Painter
from torchdebug.reports.parts import Part, Preformatted, Text
from torchdebug.reports.run import RunReport, StepRecord
from torchdebug.training.output.listener import Listener, RunView

_FIRST_PLOT_SECONDS = 0.5
_PLOT_SECONDS = 1.5
_TEXT_SECONDS = 0.5
_DECISIONS_SHOWN = 3
_BLANK = {"text/plain": ""}


def without_last_failure(report: RunReport) -> RunReport:
    """Leave out what the error's own report is about to say."""
    if report.ending != "failed" or not report.decisions or report.decisions[-1].retried:
        return report
    earlier = tuple(each for each in report.decisions if each.step != report.decisions[-1].step)
    return replace(
        report,
        decisions=earlier,
        leak=None,
        peak_place=None,
        holders=(),
        advice=(),
    )


class LiveListener(Listener):
    """Keeps two outputs of the cell up to date: the run's picture, and its progress or summary."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._undo = ExitStack()
        self._plot = DisplayHandle()
        self._text = DisplayHandle()
        self._is_in_place = False
        self._is_picture_final = False
        self._was_cleared = False
        self._capturing: set[str] = set()
        """The ids of the Output widgets that take the cell's output at the moment, clearing included."""
        self._picture: bytes | None = None
        self._plot_due = time.monotonic() + _FIRST_PLOT_SECONDS
        self._text_due = 0.0

    def started(self, run: RunView) -> None:
        super().started(run)
        self._is_picture_final = False
        self._painter = Painter(self._show)
        self._undo.callback(self._painter.close)
        # Colab's output.clear() sends its message past IPython's display machinery.
        if (session := getattr(self._shell.display_pub, "session", None)) is not None:
            self._undo.enter_context(wrapped(session, "send", self._note_clearing))
        # Now, since an output that came later would cut a progress bar of the user's in two.
        if not self._is_in_place:
            self._reserve_places()

    def paused(self) -> None:
        self.ended()
        self._is_picture_final = True  # Unless the run goes on.

    @contextmanager
    def in_place(self) -> Iterator[None]:
        try:
            self._is_in_place = True
            yield
        finally:
            self._is_in_place = False

    def step_ended(self, record: StepRecord) -> None:
        if time.monotonic() >= self._text_due:
            self._refresh()

    def cache_reset(self) -> None:
        self._plot_due = min(self._plot_due, self._text_due)  # The next step shows it.

    def decided(self, decision: Decision) -> None:
        if decision.retried:
            self._refresh()

    def found(self, finding: Finding) -> None:
        self._refresh()

    def logged(self, line: str) -> None:
        print(line)

    def ended(self) -> None:
        self._undo.close()
        report = self.run.report()
        if not (report.steps or report.timeline):
            self._text.update(_BLANK, raw=True)
            return
        if self._was_cleared:
            self._replace_places()
        summary = without_last_failure(report)
        self._text.update({"text/plain": str(summary), "text/html": summary._repr_html_()}, raw=True)
        if self._is_picture_final:
            return
        from torchdebug.reports.figures import to_png  # Matplotlib is slow to import, so the text goes first.

        self._show(to_png(report.figure()))

    def _refresh(self) -> None:
        if self._was_cleared and not self._capturing:
            self._replace_places()
            if self._picture is not None:
                self._show(self._picture)
        progress = self.run.progress()
        report = self.run.report()
        lines = [str(progress), *map(str, report.decisions[-_DECISIONS_SHOWN:])]
        parts: list[Part] = [Text(lines[0]), *map(Preformatted, lines[1:])]
        findings = [Text(str(finding), "warning") for finding in report.findings]
        bar = "<progress></progress>"
        if progress.max_steps is not None:
            bar = f'<progress value="{progress.steps}" max="{progress.max_steps}"></progress>'
        text = "\n".join([*(finding.text for finding in findings), *lines])
        html = (to_html(findings) if findings else "") + bar + to_html(parts)
        self._text.update({"text/plain": text, "text/html": html}, raw=True)
        now = time.monotonic()
        if now >= self._plot_due and report.steps:
            self._painter.request(report)
            self._plot_due = now + _PLOT_SECONDS
        self._text_due = now + _TEXT_SECONDS

    def _replace_places(self) -> None:
        # The old outputs are still there if only a part was cleared, as Colab allows.
        self._plot.update(_BLANK, raw=True)
        self._text.update(_BLANK, raw=True)
        self._reserve_places()

    def _reserve_places(self) -> None:
        self._was_cleared = False
        self._plot = DisplayHandle()
        self._text = DisplayHandle()
        for handle in (self._plot, self._text):
            handle.display(_BLANK, raw=True)

    def _note_clearing(self, send: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        message = args[1] if len(args) > 1 else kwargs.get("msg_or_type")
        kind = message.get("msg_type") if isinstance(message, dict) else message
        if kind == "clear_output" and not self._capturing:
            self._was_cleared = True
        elif kind == "comm_msg":
            self._note_capturing(args[2] if len(args) > 2 else kwargs.get("content"))
        return send(*args, **kwargs)

    def _note_capturing(self, content: object) -> None:
        """An Output widget sends the cell's `msg_id` as `with` enters it, and an empty one as it leaves."""
        match content:
            case {"comm_id": str(widget), "data": {"state": {"msg_id": ""}}}:
                self._capturing.discard(widget)
            case {"comm_id": str(widget), "data": {"state": {"msg_id": str()}}}:
                self._capturing.add(widget)

    def _show(self, png: bytes) -> None:
        self._picture = png
        encoded = base64.b64encode(png).decode()
        self._plot.update({"image/png": encoded, "text/plain": "<plot of the run>"}, raw=True)

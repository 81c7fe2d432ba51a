"""A run's plot and summary in a notebook, updated as it goes. What is saved is a plain picture."""

import base64
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import DisplayHandle

from torchdebug._patching import wrapped
from torchdebug.reports.decision import Decision
from torchdebug.reports.finding import Finding
from torchdebug.reports.parts import Part, Preformatted, Text
from torchdebug.reports.run import RunReport, StepRecord
from torchdebug.training.output.listener import Listener, RunView

_FIRST_PLOT_SECONDS = 1.0
_TEXT_SECONDS = 0.5
# Drawing takes a tenth of a second or more, and may have this share of the run's time.
_DRAWING_SHARE = 0.02
_DECISIONS_SHOWN = 3
_BLANK = {"text/plain": ""}


def without_last_failure(report: RunReport) -> RunReport:
    """Leave out what the error's own report is about to say."""
    if report.ending != "failed" or not report.decisions or report.decisions[-1].retried:
        return report
    step = report.decisions[-1].step
    return replace(report, decisions=tuple(each for each in report.decisions if each.step != step), leak=None)


class LiveListener(Listener):
    def __init__(self, shell: InteractiveShell) -> None:
        self._shell, self._undo = shell, ExitStack()
        self._plot, self._text = DisplayHandle(), DisplayHandle()
        self._is_shown = self._was_cleared = False
        self._seconds_drawing = 0.0
        self._plot_due, self._text_due = time.monotonic() + _FIRST_PLOT_SECONDS, 0.0

    def started(self, run: RunView) -> None:
        super().started(run)
        self._undo.enter_context(wrapped(self._shell.display_pub, "clear_output", self._note_clearing))

    def step_ended(self, record: StepRecord) -> None:
        if time.monotonic() >= self._text_due:
            self._refresh()

    def decided(self, decision: Decision) -> None:
        if decision.retried:
            self._refresh()

    def found(self, finding: Finding) -> None:
        self._plot_due = max(self._plot_due, time.monotonic() + _TEXT_SECONDS)  # This may be inside backward.
        self._refresh()

    def logged(self, line: str) -> None:
        print(line)

    def ended(self) -> None:
        self._undo.close()
        if self.run.progress().steps or self._is_shown:
            report = self.run.report()
            if self._was_cleared:
                self._give_up_places()
            self._reserve_places()
            summary = without_last_failure(report)
            self._text.update({"text/plain": str(summary), "text/html": summary._repr_html_()}, raw=True)
            self._draw(report)

    def _refresh(self) -> None:
        from torchdebug.reports.html import to_html

        self._reserve_places()
        progress, report = self.run.progress(), self.run.report()
        lines = [str(progress), *map(str, report.decisions[-_DECISIONS_SHOWN:])]
        parts: list[Part] = [Text(lines[0]), *map(Preformatted, lines[1:])]
        findings = [Text(str(finding), "warning") for finding in report.findings]
        total = progress.max_steps
        bar = (
            "<progress></progress>"
            if total is None
            else f'<progress value="{progress.steps}" max="{total}"></progress>'
        )
        text = "\n".join([*(finding.text for finding in findings), *lines])
        html = (to_html(findings) if findings else "") + bar + to_html(parts)
        self._text.update({"text/plain": text, "text/html": html}, raw=True)
        if (started := time.monotonic()) >= self._plot_due:
            self._draw(report)
            self._plot_due = time.monotonic() + min(self._seconds_drawing / _DRAWING_SHARE, 30)
        self._text_due = max(started, time.monotonic()) + _TEXT_SECONDS

    def _reserve_places(self) -> None:
        if not self._is_shown:
            self._is_shown = True
            for handle in (self._plot, self._text):
                handle.display(_BLANK, raw=True)

    def _note_clearing(self, clear: Callable[..., None], *args: object, **kwargs: object) -> None:
        self._was_cleared = self._is_shown
        clear(*args, **kwargs)

    def _give_up_places(self) -> None:
        for handle in (self._plot, self._text):  # They are still there if it was a widget that was cleared.
            handle.update(_BLANK, raw=True)
        self._plot, self._text, self._is_shown = DisplayHandle(), DisplayHandle(), False

    def _draw(self, report: RunReport) -> None:
        from torchdebug.reports.figures import to_png
        from torchdebug.reports.run_figure import draw_run

        started = time.monotonic()
        png = base64.b64encode(to_png(draw_run(report))).decode()
        self._seconds_drawing = time.monotonic() - started
        self._plot.update({"image/png": png, "text/plain": f"<plot of memory on {report.device}>"}, raw=True)

import io
import logging
import os
import re
import sys

import pytest

import torchdebug
from tests.training.test_script import Job
from torchdebug.training.output import listener


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        lines = []
        for written in re.sub(r"\x1b\[[\d;]*m", "", self.getvalue()).split("\n"):
            line = ""
            for text in written.split("\r"):
                line = text + line[len(text) :]
            lines.append(line.rstrip())
        return lines


def draw_on(terminal, monkeypatch):
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, terminal)
    for name in ("_FIRST_SECONDS", "_TERMINAL_SECONDS"):
        monkeypatch.setattr(listener, name, 0)


@pytest.mark.parametrize(
    ("say", "expected"),
    [
        (lambda number, log: print(number), ["0", "1", "2"]),
        (lambda number, log: log.warning("loss %d", number), ["loss 0", "loss 1", "loss 2"]),
        (lambda number, log: print(".", end="", flush=True), ["..."]),
        (lambda number, log: print(f"\rstep {number}", end="", flush=True), ["step 2"]),
        (lambda number, log: None, []),
    ],
)
def test_the_progress_line_leaves_the_users_output_as_it_is(monkeypatch, say, expected):
    terminal, job, log = Terminal(), Job(), logging.Logger("user")
    log.addHandler(logging.StreamHandler(terminal))
    draw_on(terminal, monkeypatch)
    monkeypatch.setattr("torchdebug.script._log", lambda *_: print("the summary"))
    with torchdebug.TrainingRun(job.model, job.optimizer) as run:
        for number, batch in enumerate(job.batches):
            run.step(job.step, batch)
            say(number, log)
    assert "steps/s, peak" in terminal.getvalue()
    assert terminal.screen() == [*expected, "the summary", ""]
    assert "write" not in vars(terminal)


def test_the_bar_fills_towards_max_steps_on_one_line(monkeypatch):
    terminal, job, shown = Terminal(), Job(), []
    draw_on(terminal, monkeypatch)
    monkeypatch.setenv("NO_COLOR", "1")  # Then only the part that is done is drawn.
    with torchdebug.TrainingRun(job.model, job.optimizer, max_steps=4) as run:
        for batch in job.batches:
            run.step(job.step, batch)
            [line] = terminal.screen()
            shown.append(line)
    assert shown[-1].startswith("step 3 of 4") and max(map(len, shown)) < 80
    first, second, third = (line.count("━") for line in shown)
    assert 0 < first < second < third


@pytest.mark.parametrize("kind", ["xterm-256color", "dumb"])
@pytest.mark.parametrize("columns", [12, 40, 60])
def test_the_bar_never_wraps_and_needs_no_more_than_ascii(monkeypatch, kind, columns):
    class Narrow(Terminal):
        encoding = "ascii"

        def fileno(self):
            return 2

    terminal, job = Narrow(), Job()
    draw_on(terminal, monkeypatch)
    monkeypatch.setenv("TERM", kind)
    monkeypatch.setattr(os, "get_terminal_size", lambda _: os.terminal_size((columns, 24)))
    with torchdebug.TrainingRun(job.model, job.optimizer, max_steps=10_000) as run:
        run.step(job.step, job.batches[0])
        [line] = terminal.screen()
    assert line.startswith("step") and line.isascii() and len(line) < columns

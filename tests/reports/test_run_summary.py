"""The words of a run's summary, from hand-made reports."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest

from torchdebug._util.sizes import GIB, MIB
from torchdebug.reports.decision import Decision
from torchdebug.reports.finding import Finding
from torchdebug.reports.memory import Reading
from torchdebug.reports.run import ResetRecord, RunReport
from torchdebug.reports.timeline import Advice

RUN = RunReport("finished", "cuda:0", 2 * GIB, None, "all", 8, 1, 1.0, 114 * MIB, 200 * MIB, 0, 0, 0)
DECISION = Decision(2, "forward", None, 786 * MIB, 851 * MIB, 2 * GIB, (), "give up")


@pytest.mark.parametrize(
    ("fields", "sentence"),
    [
        ({"largest_batch": 40}, "A batch of about 40 (now 5) would fit."),
        ({"largest_batch": 40, "is_batch_lower_bound": True}, "A batch of at least 40 (now 5) would fit."),
        ({"batch": None, "batch_scale": 31.51}, "A batch about 32 times this size would fit."),
        ({"batch": None, "batch_scale": 315.1}, None),
        ({"largest_batch": 5}, None),
        ({"largest_batch": 6000}, None),
        ({"largest_batch": 40, "ending": "failed"}, None),
        ({"largest_batch": 40, "findings": (Finding("missing_step", 3, "Nothing is learned."),)}, None),
    ],
)
def test_the_batch_estimate_is_given_only_where_it_is_of_use(fields, sentence):
    lines = str(replace(RUN, **{"batch": 5} | fields)).splitlines()
    assert next((line for line in lines if "would fit" in line), None) == sentence


def test_a_run_that_failed_for_another_reason_says_little_about_memory():
    reading = Reading(MIB, 2 * MIB, 0)
    failed = replace(RUN, ending="failed", resets=1, reset_history=(ResetRecord(0, reading, reading),))
    assert str(failed) == failed.headline()
    assert "cache reset" in str(replace(failed, is_short=True))


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"cached": 900 * MIB, "outside": 100 * MIB}, "in use, 900 MiB cached in smaller pieces)"),
        ({"outside": 900 * MIB}, "in use, 900 MiB held outside PyTorch)"),
        ({"cached": 100 * MIB, "wanted": 2 * GIB}, "in use)"),
    ],
)
def test_a_decision_explains_why_what_seems_free_was_not(fields, ending):
    assert str(replace(DECISION, **fields)).splitlines()[0].endswith(ending)


def test_a_peak_above_the_limit_says_that_it_counts_the_host():
    assert "110 MiB limit, counting what was then moved" in str(replace(RUN, limit=110 * MIB, moved=MIB))


def test_a_reset_shows_the_memory_before_and_after():
    reset = ResetRecord(8, Reading(60 * MIB, 200 * MIB, 0), Reading(50 * MIB, 120 * MIB, 0))
    assert (
        "1 cache reset took reserved memory from 200 MiB to 120 MiB, and allocated from 60.0 MiB to 50.0 MiB."
    ) in str(replace(RUN, resets=1, reset_history=(reset,)))


def test_nothing_but_advice_stands_under_its_heading():
    report = replace(RUN, advice=(Advice("halve the batch", MIB),), decisions=(DECISION,), notes=("A note.",))
    assert str(report).endswith("What else would lower the peak\n1.00 MiB: halve the batch.")


def test_a_failed_run_is_saved_with_its_error_and_without_display_flags(notebook, tmp_path):
    notebook.run("import torch; model = torch.nn.Linear(2, 2)")
    notebook.attempt(
        "%%train_step -o report\nmodel(torch.ones(2)).sum().backward()\nraise ValueError('<b>ad')"
    )
    for name in ("run.html", "run.json"):
        notebook["report"].save(tmp_path / name)
    assert "The run failed with ValueError: &lt;b&gt;ad" in (tmp_path / "run.html").read_text()
    data = json.loads((tmp_path / "run.json").read_text())
    assert data["error"] == "ValueError: <b>ad"
    assert not data.keys() & {"is_short", "is_scripts", "could_be_faster"}


def test_a_terminal_that_has_printed_a_finding_does_not_end_with_no_findings(notebook):
    notebook.run("import torch; x = torch.ones(2); model = torch.nn.Linear(2, 2)")
    notebook.run("opt = torch.optim.SGD(model.parameters())")
    loop = "for _ in range(4):\n opt.zero_grad(); (model(x).sum() / 0).backward(); opt.step()"
    text = notebook.run(f"%%train_step\n{loop}").text
    assert text.count("Finding, step") == 1 and "No findings" not in text


INTERRUPTED = """
import os, pickle, queue, signal, sys
from torchdebug.reports.painter import Painter
signal.signal(signal.SIGINT, lambda *_: None)
report = pickle.load(sys.stdin.buffer)
pictures = queue.Queue()
painter = Painter(pictures.put)
for _ in range(2):
    painter.request(report)
    pictures.get(timeout=60)
    os.killpg(0, signal.SIGINT)
painter.close()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no process groups")
def test_pictures_go_on_after_an_interrupt_of_the_whole_process_group():
    command = [sys.executable, "-c", INTERRUPTED]
    assert subprocess.run(command, input=pickle.dumps(RUN), start_new_session=True).returncode == 0

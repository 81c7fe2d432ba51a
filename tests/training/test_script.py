import json
import logging
import weakref
from pathlib import Path

import numpy
import pandas
import pytest
import torch
import torch.nn.functional as F
from matplotlib.text import Text
from torch import nn

import torchdebug
from tests.training.faults import FailAt, frozen
from torchdebug._util.sizes import MIB
from torchdebug.memory.meter import CpuMeter
from torchdebug.reports.figures import to_png
from torchdebug.training.state import history

SAMPLE = Path(__file__).parents[1] / "formats" / "run-v1.json"


class Job:
    def __init__(self, rows=8):
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(8)]
        self.model = nn.Sequential(*blocks, nn.Linear(32, 3))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.batches = [(torch.randn(rows, 32), torch.randint(3, (rows,))) for _ in range(3)]
        self.seen = 0

    def step(self, batch):
        self.seen += len(batch[0])
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        loss.backward()
        self.optimizer.step()
        return loss

    def train(self, epochs=2, **options):
        self.losses = []
        with torchdebug.TrainingRun(self.model, self.optimizer, **options) as run:
            for _ in range(epochs):
                with run.epoch():
                    for batch in self.batches:
                        self.losses.append(run.step(self.step, batch).item())
        return run.report

    def state(self):
        return frozen(self.model.state_dict()), self.seen, self.losses


def test_a_step_is_retried_exactly_and_the_decision_is_logged(caplog):
    plain, disturbed = Job(), Job()
    plain.losses = [plain.step(batch).item() for batch in plain.batches * 2]
    with caplog.at_level(logging.INFO, "torchdebug"), FailAt(20):
        report = disturbed.train()
    assert disturbed.state() == plain.state()
    assert (report.steps, report.epochs, len(report.decisions)) == (6, 2, 1)
    assert [record.levelname for record in caplog.records] == ["WARNING", "WARNING", "INFO"]
    assert "out of memory in forward" in caplog.messages[0] and caplog.messages[2] == str(report)


def test_max_steps_leaves_the_block_after_the_last_result():
    job = Job()
    assert (job.train(max_steps=4).ending, len(job.losses)) == ("stopped", 4)


def test_split_returns_the_loss_of_the_whole_batch():
    plain, split = Job(rows=4096), Job(rows=4096)
    losses = [plain.step(batch).item() for batch in plain.batches]
    report = split.train(
        1, checkpoint="off", split=True, host_limit=0, limit=CpuMeter().read().allocated + 7 * MIB
    )
    assert "split into 2 parts" in report.decisions[-1].action
    assert split.losses == pytest.approx(losses) and split.seen == plain.seen


def test_an_error_that_the_script_handles_pins_nothing():
    job, references = Job(), []

    def failing():
        references.append(weakref.ref(held := torch.ones(3)))
        raise ValueError(len(held))

    with torchdebug.TrainingRun(job.model) as run:
        with pytest.raises(ValueError):
            run.step(failing)
        run.step(job.step, job.batches[0])
    assert references[0]() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": "lots"}, "not a size"),
        ({"checkpoint": True}, "all, fit or off"),
        ({"modules": "h.*"}, "matches no module"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Job().train(**options)


def test_runs_do_not_nest():
    with torchdebug.TrainingRun(), pytest.raises(ValueError, match="already active"):
        Job().train()


def test_the_report_prints_draws_and_saves(tmp_path):
    job = Job()
    job.model.add_module("<script>$x$", nn.Sequential(nn.Linear(3, 4096), nn.GELU(), nn.Linear(4096, 3)))
    with FailAt(20):
        report = job.train()
    assert str(report).startswith("6 steps in 2 epochs on cpu") and "<script>$x$" in str(report)
    assert list(pandas.DataFrame(report.records())["step"]) == [1, 2, 3, 4, 5, 6]
    labels = {text.get_text() for text in report.figure().findobj(Text)}
    assert labels >= {"peak", "before reset", "after reset", "recovered"}
    report.save(tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text()
    assert "data:image/png" in page and "&lt;script&gt;" in page and "<script" not in page
    with pytest.raises(ValueError, match=r"end the name with \.html or \.json"):
        report.save(tmp_path / "run.txt")


def has_layout(value, sample):
    """Keys may be added within a version, but none may go."""
    if isinstance(sample, dict):
        return all(key in value and has_layout(value[key], item) for key, item in sample.items())
    return not (isinstance(sample, list) and sample) or has_layout(value[0], sample[0])


def test_json_keeps_the_layout_of_version_1(tmp_path):
    job = Job()
    with FailAt(20):
        job.train().save(tmp_path / "run.json")
    written, sample = (json.loads(path.read_text()) for path in (tmp_path / "run.json", SAMPLE))
    assert written["version"] == 1 and has_layout(written, sample)


def test_a_long_run_keeps_a_bounded_history_and_a_small_picture(monkeypatch):
    monkeypatch.setattr(history, "MOST_RECORDS", 64)
    weight = torch.zeros(1, requires_grad=True)
    _unrelated = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    with torchdebug.TrainingRun() as run:
        for _ in range(1000):
            run.step(lambda: weight.sum().backward())
    records = run.report.records()
    assert len(records) <= 64 and sum(record["steps"] for record in records) == records[-1]["step"] == 1000
    assert len(to_png(run.report.figure())) < 100_000


def test_a_count_may_be_a_numpy_integer():
    job = Job()
    with torchdebug.TrainingRun(max_steps=numpy.int64(2)) as run:
        for batch in job.batches:
            run.step(job.step, batch)
    assert run.report.steps == 2


def test_a_bad_option_shows_no_frame_but_the_users():
    with pytest.raises(ValueError, match="takes all, fit or off") as caught:
        torchdebug.TrainingRun(checkpoint="some")
    assert "<string>" not in str(torchdebug.explain(caught.value))

"""The records, and how checks behave inside a run."""

import json
import logging
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchdebug
from tests.findings import language_models
from tests.findings.programs import CLIP, FAULTY, LOSS, SCALED, SCALER, SETUP, loop
from tests.support import run_in_kernel, text_of
from tests.training.faults import FailAt
from torchdebug.reports.finding import Finding
from torchdebug.training.observers.findings.clearing import UnclearedGradients

MAGIC = "%%train_step -o report --reset never"
NORM = "torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()"
UNCLEARED = FAULTY["uncleared_gradients"][1]


def figures(report):
    return [row[name] for row in report.records() for name in ("loss", "lr", "grad_norm")]


@pytest.mark.parametrize(
    ("setup", "cell"),
    [
        ("", loop(then=f"log += [loss.item(), 0.01, {NORM}]")),
        (SCALER.format(1024.0), loop(**SCALED, then=f"log += [loss.item(), 0.01, {NORM}]")),
        (
            SCALER.format(1024.0) + "opt = torch.optim.Adam(model.parameters(), 0.01, fused=True)",
            loop(**SCALED, then=f"log += [loss.item(), 0.01, {NORM}]"),
        ),
        (
            "from torch.nn.utils import clip_grad_norm_",
            loop(
                step="log += [loss.item(), 0.01, clip_grad_norm_(model.parameters(), 0.01).item()]",
                then="opt.step()",
            ),
        ),
        (
            "",
            loop(
                clear="if i % 2 == 0: opt.zero_grad(); total = 0",
                step="total += loss.item()",
                then=f"if i % 2: opt.step(); log += [total, 0.01, {NORM}]",
            ),
        ),
        (
            SCALER.format(1024.0),
            loop(
                backward=SCALED["backward"],
                step=f"log += [loss.item(), 0.01, {NORM} / 1024]",
                then=CLIP.format(1.0),
            ),
        ),
        ("del opt", loop(clear="model.zero_grad()", step=f"log += [loss.item(), None, {NORM}]")),
    ],
    ids=["plain", "scaler", "fused", "clipped", "accumulated", "clipped while scaled", "no optimizer"],
)
def test_records_hold_the_users_own_figures(notebook, setup, cell):
    notebook.run(f"{SETUP}log = []\n{setup}")
    notebook.run(f"{MAGIC}\n{cell}")
    assert figures(notebook["report"]) == pytest.approx(notebook["log"], abs=1e-4)


def test_steps_that_are_run_again_are_recorded_once(notebook):
    notebook.run(SETUP)
    notebook.run(f"{MAGIC}\n{loop()}")
    expected = figures(notebook["report"])
    notebook.run(SETUP)
    notebook.run(f"{MAGIC} --compare\n{loop()}")
    assert len(notebook["report"].comparison) == 3
    assert (figures(notebook["report"]), notebook["report"].findings) == (expected, ())


def test_checks_run_no_operator_that_a_mode_sees_and_change_no_number(notebook):
    outcomes = []
    for option in ("", "--no-checks"):
        notebook.run(SETUP)
        with FailAt() as mode:
            notebook.run(f"{MAGIC} {option}\n{UNCLEARED}")
        outcomes.append((mode.count, figures(notebook["report"]), len(notebook["report"].findings)))
    assert outcomes[0] == (*outcomes[1][:2], 1) and outcomes[1][2] == 0


@pytest.mark.parametrize(
    ("error", "lines"), [(KeyError("odd"), 1), (torch.OutOfMemoryError("CUDA out of memory"), 0)]
)
def test_a_check_that_fails_leaves_training_alone(notebook, monkeypatch, error, lines):
    def fail(*args):
        raise error

    monkeypatch.setattr(UnclearedGradients, "before_backward", fail)
    notebook.run(SETUP)
    assert notebook.run(f"{MAGIC}\n{loop()}").text.count("uncleared_gradients failed") == lines
    assert (notebook["report"].steps, notebook["report"].decisions) == (32, ())


def test_check_finite_stops_at_an_unscaled_loss_that_is_nan(notebook):
    notebook.run(SETUP + SCALER.format(8.0) + "features[20, 0] = torch.nan")
    cell = notebook.attempt(f"{MAGIC} --check-finite\n{loop(**SCALED)}")
    assert isinstance(cell.error, FloatingPointError) and notebook["i"] == 2


def test_ignored_labels_are_found_in_a_loss_by_chunks(notebook):
    notebook.run(f"{SETUP}model = nn.Sequential(nn.Linear(10, 40_000)); opt = adam(model)")
    notebook.run("data = [(torch.randn(512, 10), torch.full([512], -100))] * 6")
    notebook.run(f"{MAGIC} --checkpoint all\n{loop(then='node = loss.grad_fn.next_functions[0][0].name()')}")
    assert "Chunked" in notebook["node"]
    assert [finding.kind for finding in notebook["report"].findings] == ["ignored_labels"]


def test_a_language_models_faults_are_found_in_a_loss_by_chunks(notebook):
    notebook.run(
        SETUP + language_models.writer("fused(h, h)") + "model.out = nn.Linear(8, 8192); opt = adam(model)"
    )
    notebook.run("data = pairs(padded.repeat(1, 16, 1))")
    cell = loop(language_models.LOSS, then="node = loss.grad_fn.next_functions[0][0].name()")
    notebook.run(f"{MAGIC} --checkpoint all\n{cell}")
    assert "Chunked" in notebook["node"]
    assert [finding.kind for finding in notebook["report"].findings] == ["no_causal_mask", "padding_in_loss"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_watched_losses_can_be_compiled_and_scripted_in_a_run_and_after_it():
    def losses(x: torch.Tensor, y: torch.Tensor):
        classes = y.argmax(1)
        distance = F.mse_loss(x, y) + F.l1_loss(x, y) + F.smooth_l1_loss(x, y) + F.huber_loss(x, y)
        binary = F.binary_cross_entropy_with_logits(x, y) + F.binary_cross_entropy(x.sigmoid(), y)
        return distance + binary + F.cross_entropy(x, classes) + F.nll_loss(x.log_softmax(1), classes)

    x = torch.randn(4, 3, requires_grad=True)
    y = torch.rand(4, 3)
    expected = losses(x, y)
    compiled = torch.compile(losses, backend="eager", fullgraph=True)
    with torchdebug.TrainingRun():
        results = [losses(x, y), compiled(x, y)]
        if hasattr(torch.jit, "script"):  # Newer versions of torch have no TorchScript.
            results.append(torch.jit.script(losses)(x, y))
    results.append(compiled(x, y))
    assert all(torch.equal(result, expected) for result in results)


def test_a_second_check_is_not_confused_by_ignored_labels(notebook):
    notebook.run(SETUP)
    loss = "F.cross_entropy(model(x), y * 0 - 100, reduction='sum') + 1"
    cell = notebook.run(f"{MAGIC}\n{loop(loss)}")
    assert "was dropped" not in cell.text


@pytest.mark.parametrize(
    ("option", "cell", "is_said"),
    [
        ("", loop(), True),
        ("--no-checks", loop(), False),
        ("", UNCLEARED, False),
        ("", f"{loop()}\n1 / 0", False),
    ],
    ids=["healthy", "unchecked", "faulty", "failed"],
)
def test_the_summary_says_when_checks_found_nothing(notebook, option, cell, is_said):
    notebook.run(SETUP)
    notebook.attempt(f"{MAGIC} {option}\n{cell}")
    assert ("No findings." in str(notebook["report"])) == is_said


def test_a_finding_shows_escape_codes_as_text():
    assert str(Finding("raw_images", 1, "`a\x1b[2J` gets")) == "Finding, step 1: `a\\x1b[2J` gets"


def test_a_module_whose_hash_changes_is_remembered_once():
    class Metric(nn.Identity):
        calls = 0

        def __hash__(self):
            return self.calls

    model = nn.Linear(2, 2)
    metric = Metric()
    references = []
    with torchdebug.TrainingRun():
        for metric.calls in range(14):
            metric(model(torch.ones(2))).sum().backward()
            references.append(weakref.getweakrefcount(metric))
    assert references[-1] == references[6]


def test_the_json_is_valid_with_a_nan_loss(notebook, tmp_path):
    notebook.run(SETUP + "features[20, 0] = torch.nan")
    notebook.run(f"{MAGIC}\n{loop()}")
    notebook["report"].save(tmp_path / "run.json")
    saved = json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail)
    assert [row["loss"] is None for row in saved["history"][:3]] == [False, False, True]
    assert (saved["findings"][0]["kind"], saved["findings"][0]["step"]) == ("nonfinite_loss", 3)


def test_a_script_logs_a_finding_once_when_it_is_found(caplog):
    network = nn.Sequential(nn.Linear(2, 2))
    sgd = torch.optim.SGD(network.parameters())
    with caplog.at_level(logging.INFO, "torchdebug"), torchdebug.TrainingRun():
        for _ in range(6):
            network(torch.ones(2)).sum().backward()
            sgd.step()
        assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert caplog.text.count("`sgd.zero_grad()`") == 1


def test_the_helpers_work_in_an_ordinary_cell(notebook):
    notebook.run(
        f"{SETUP}import torchdebug\nx, y = data[0]\n{LOSS}.backward()\nspoilt = torch.tensor([torch.nan])"
    )
    assert "model.3" in str(notebook.run("torchdebug.debug.grad_norms(model)").value)
    assert "spoilt" in str(notebook.run("from torchdebug.debug import nonfinite\nnonfinite()").value)


@pytest.mark.long
def test_a_kernel_shows_a_finding_once_above_the_summary():
    text = text_of(run_in_kernel("%load_ext torchdebug", SETUP, f"{MAGIC}\n{UNCLEARED}")[-1])
    assert text.count("Finding, step 4") == 1 and text.index("Finding") < text.index("32 steps")


@pytest.mark.cuda
def test_on_a_gpu_steady_steps_neither_wait_nor_hold_memory():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    x = torch.zeros(4, 8, device="cuda")
    allocated = []

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
        allocated.append(torch.cuda.memory_allocated())

    step()
    with torchdebug.TrainingRun(checkpoint="off", reset="never") as run:
        for number in range(60):
            torch.cuda.set_sync_debug_mode("error" if 20 <= number < 59 else "default")
            step()
    assert set(allocated[20:]) == {allocated[0]}
    assert not any("dropped" in note for note in run.report.notes)
    assert all(
        row["lr"] == 0.5 and None not in (row["loss"], row["grad_norm"]) for row in run.report.records()
    )


@pytest.mark.cuda
def test_on_a_gpu_following_the_labels_of_every_batch_does_not_wait():
    model = nn.Sequential(nn.Linear(8, 4)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    x = torch.zeros(4, 8, device="cuda")
    labels = torch.zeros(4, dtype=torch.long, device="cuda")
    with torchdebug.TrainingRun(checkpoint="off", reset="never") as run:
        for number in range(30):
            torch.cuda.set_sync_debug_mode("error" if 20 <= number < 29 else "default")
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            optimizer.step()
    assert not any("dropped" in note for note in run.report.notes)

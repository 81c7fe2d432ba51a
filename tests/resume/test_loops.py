"""Real allocations fail inside CPU kernels, in loops that cannot be run again."""

import random

import pytest

from tests import failalloc
from tests.real_work import test_hugging_face, test_lightning
from tests.real_work.twice import PRELUDE, load, outcome, twice
from tests.resume.support import limit
from torchdebug.memory.moved import MOVED
from torchdebug.training.state.steps import Steps

FUNCTION = """
def block():
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.1))
model = nn.Sequential(*(block() for _ in range(8)), nn.Linear(64, 10))
opt = torch.optim.AdamW(model.parameters())
rows = torch.utils.data.TensorDataset(torch.randn(256, 64), torch.randint(10, (256,)))
loader = torch.utils.data.DataLoader(rows, batch_size=64, shuffle=True)
def train():
    for epoch in range(2):
        for number, (x, y) in enumerate(loader):
            with torch.autocast("cpu"):
                loss = F.cross_entropy(model(x), y)
            loss.backward()
            log.append(loss.item())
            if number % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                opt.step()
                opt.zero_grad()
        with torch.no_grad():
            log.append(model.eval()(rows.tensors[0]).sum().item())
        model.train()
"""
LOOPS = {
    "function": (FUNCTION, "train()", ("model", "opt")),
    "trainer": (
        test_hugging_face.TINY + test_hugging_face.trainer(logging_steps=1, optim="adamw_torch"),
        "trainer.train(); [each.get('grad_norm') for each in trainer.state.log_history]",
        test_hugging_face.HOLDERS,
    ),
    "lightning": (
        test_lightning.TINY.replace("32, 32)", "8, 8)")
        + test_lightning.trainer(max_epochs=2, enable_progress_bar=False).replace("SGD", "RMSprop"),
        f"{test_lightning.FIT}; dict(trainer.callback_metrics)",
        test_lightning.HOLDERS,
    ),
}


@pytest.fixture(scope="module", autouse=True)
def libraries():
    load("transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "lightning")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fail_in_each_phase(monkeypatch):
    """From the second step on, the third allocation after each change of phase fails."""
    failalloc.library()
    enter = Steps.enter

    def enter_and_fail(steps, phase):
        if steps.count and phase != steps.phase:
            failalloc.fail_after(2 if phase in ("forward", "backward", "update") else None)
        enter(steps, phase)

    monkeypatch.setattr(Steps, "enter", enter_and_fail)
    yield
    failalloc.fail_after(None)


@pytest.mark.parametrize("name", LOOPS)
def test_a_failure_in_each_phase_changes_nothing(notebook, name, fail_in_each_phase):
    setup, cell, holders = LOOPS[name]
    # Sampling the layers allocates too, and would take the failure that is meant for the optimizer.
    report = twice(notebook, setup, cell, "--limit 4GB --no-checks", holders=holders)
    assert {each.phase for each in report.decisions} == {"forward", "backward", "update"}
    assert all(each.action == "reset the caches and went on" and each.repeats for each in report.decisions)
    assert f"Memory ran out in {report.steps - 1} steps." in str(report)


def test_any_allocation_of_a_step_may_fail(notebook):
    failalloc.library()
    notebook.run("from tests import failalloc")
    setup = FUNCTION.replace("range(8)", "range(1)")
    before = failalloc.count()
    expected = outcome(notebook, setup, "train()")
    phases = set()
    for number in random.Random(0).sample(range((failalloc.count() - before) // 2), 20):
        cell = f"%%train_step -o report --limit 4GB --reset never\nfailalloc.fail_after({number})\ntrain()"
        assert outcome(notebook, setup, cell) == expected, number
        phases |= {each.phase for each in notebook["report"].decisions}
    assert phases >= {"forward", "backward"}


@pytest.mark.parametrize("options", ["", "--checkpoint off"])
@pytest.mark.parametrize("name", LOOPS)
def test_a_limit_far_below_the_peak_is_met_by_moving(notebook, name, options):
    setup, cell, holders = LOOPS[name]
    expected = outcome(notebook, setup, f"%%train_step -o report --log {options}\n{cell}", holders)
    notebook.run(PRELUDE + setup + "\nloss = None")
    checkpointed_peak = notebook["report"].history[1].peak  # Later steps may find it not worth recomputing.
    most = (checkpointed_peak + 3 * limit(0)) // 4 + 200_000
    assert (
        outcome(notebook, setup, f"%%train_step -o report --limit {most} {options}\n{cell}", holders)
        == expected
    )
    report = notebook["report"]
    assert report.peak <= most and report.moved and "to the host and went on" in str(report)
    assert not MOVED


@pytest.mark.parametrize(("name", "epochs"), [("function", 2), ("trainer", 1), ("lightning", 2)])
def test_a_pass_over_the_training_loader_is_an_epoch(notebook, name, epochs):
    setup, cell, holders = LOOPS[name]
    report = twice(notebook, setup, cell, holders=holders)
    assert report.epochs == epochs and not [note for note in report.notes if "epoch" in note]

"""Who sees the error first, how much may move, and what an epoch is."""

import io
import textwrap
from contextlib import nullcontext

import pytest
import torch

import torchdebug
from tests import failalloc
from tests.real_work.twice import PRELUDE, load, twice
from tests.resume.support import limit
from torchdebug import _torch_private
from torchdebug._torch_private import old_swap
from torchdebug._torch_private.pointers import MOVING
from torchdebug._util.sizes import MIB
from torchdebug.memory import moved

SETUP = """
model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(8)))
opt = torch.optim.AdamW(model.parameters())
x = torch.randn(1024, 256)
def step(rows=1024):
    opt.zero_grad()
    model(x[:rows]).square().mean().backward()
    opt.step()
"""
LOOP = "for _ in range(3): step()"


def tight(notebook, cell, options="", megabytes=6):
    notebook.run(PRELUDE + SETUP)
    return notebook.attempt(
        f"%%train_step -o report --checkpoint off --limit {limit(megabytes)} {options}\n{cell}"
    )


@pytest.mark.parametrize("kind", ["torch.cuda.OutOfMemoryError", "(ValueError, RuntimeError)", ""])
def test_the_users_handler_sees_the_error_first(notebook, kind):
    cell = tight(notebook, f"for _ in range(2):\n    try: step()\n    except {kind}: log.append('skipped')")
    assert cell.error is None and notebook["log"] == ["skipped"] * 2 and not notebook["report"].decisions


GOING_ON = {
    "a loop in the caller": """
        def guarded():
            try: step()
            except Exception: return log.append("caught")
        for _ in range(2): guarded()
    """,
    "the next epoch": """
        for epoch in range(2):
            for _ in range(2):
                try: step()
                except Exception: log.append("caught"); break
    """,
    "a smaller batch": """
        try: step()
        except RuntimeError: log.append("caught"); step(8)
    """,
    "words about memory": """
        try: step()
        except RuntimeError as error: log.append("caught" if "out of memory" in str(error) else error)
    """,
}
ENDING = {
    "an interrupt": f"try:\n    {LOOP}\nexcept KeyboardInterrupt: pass",
    "cleaning up": f"try:\n    {LOOP}\nexcept Exception: log.clear(); raise",
    "finally": f"try:\n    {LOOP}\nfinally: pass",
    "a message": f"try:\n    {LOOP}\nexcept Exception as error: log.append(f'training failed: {{error}}')",
    "in a function": f"def main():\n    try:\n        {LOOP}\n    except: log.append('failed')\nmain()",
    "saving": f"save_train_state = log.clear\ntry:\n    {LOOP}\nexcept Exception: save_train_state()",
    "leaving the loop": "for _ in range(3):\n    try: step()\n    except RuntimeError: log.append(1); break",
    "exiting": "import sys\nfor _ in range(3):\n    try: step()\n    except Exception: sys.exit(1)",
}


@pytest.mark.parametrize("name", GOING_ON)
def test_a_handler_after_which_training_goes_on_sees_the_error_first(notebook, name):
    tight(notebook, textwrap.dedent(GOING_ON[name]))
    assert notebook["log"][0] == "caught"


@pytest.mark.parametrize("name", ENDING)
def test_a_handler_that_could_only_end_the_training_does_not_count(notebook, name):
    assert tight(notebook, ENDING[name]).error is None and notebook["report"].moved and not notebook["log"]


def test_a_handler_that_lets_the_error_through_is_named(notebook):
    cell = tight(notebook, "try: step()\nexcept torch.OutOfMemoryError: raise")
    assert "no   nothing is waiting to catch the error (your `except` on line 3 is;" in cell.text


def test_a_handler_around_the_whole_run_does_not_count(notebook):
    notebook.run(PRELUDE + SETUP)
    try:
        with torchdebug.TrainingRun(limit=limit(6)) as run:
            notebook["step"]()
    except torch.OutOfMemoryError:
        pytest.fail("it was not resumed")
    assert run.report.moved


def test_accelerates_finder_sees_the_error_first(notebook):
    load("accelerate")
    notebook.run("from accelerate import find_executable_batch_size as find")
    tight(notebook, "find(lambda rows: (step(rows), log.append(rows)), 1024)()", "--reset never", 16)
    assert notebook["log"][0] < 1024 and not notebook["report"].moved


def test_lightnings_tuner_sees_the_error_first(notebook, tmp_path, monkeypatch):
    load("lightning")
    monkeypatch.chdir(tmp_path)
    notebook.run("""
        import lightning as L
        from lightning.pytorch.tuner import Tuner
        class Net(L.LightningModule):
            batch_size = 64
            def training_step(self, rows): return self.net(x[rows % 1024]).sum()
            def configure_optimizers(self): return torch.optim.SGD(self.parameters())
            def train_dataloader(self): return torch.utils.data.DataLoader(range(10**5), self.batch_size)
        trainer = L.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, max_epochs=1)
    """)
    monkeypatch.setattr("lightning.pytorch.tuner.batch_size_scaling.is_oom_error", lambda _: True)
    cell = (
        "net = Net(); net.net = model\nTuner(trainer).scale_batch_size(net, init_val=64, steps_per_trial=1)"
    )
    assert tight(notebook, cell, megabytes=12).value < 1024 and not notebook["report"].moved


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ("--retries 0", "no   an attempt is left (--retries is 0)"),
        ("--host-limit 0", "no   tensors can move to the host (--host-limit is 0)"),
        ("--host-limit 2 MiB", "no   the host has room (2.00 MiB allowed;"),
    ],
)
def test_the_error_is_raised_where_moving_is_not_allowed(notebook, options, refusal):
    cell = tight(notebook, LOOP, options)
    assert type(cell.error) is torch.OutOfMemoryError and refusal in cell.text
    assert notebook["report"].moved <= 2 * MIB * ("MiB" in options)
    assert "yes  a cache reset is enough" not in cell.text


def test_an_operator_that_may_have_half_written_is_not_repeated(notebook):
    failalloc.library()
    notebook.run(PRELUDE + "from tests import failalloc\nx, at = torch.ones(64), torch.arange(64)")
    cell = notebook.attempt(
        "%%train_step\nfailalloc.fail_after(0)\nx.index_reduce_(0, at, x.new_ones(1).expand(64), 'mean')"
    )
    assert "(index_reduce_ may have written half of its result)" in cell.text


def test_a_leak_is_still_reported(notebook):
    cell = tight(
        notebook, "for _ in range(24):\n    step(64)\n    log.append(torch.ones(2**18))", megabytes=12
    )
    assert cell.error is None and notebook["report"].moved > 12 * MIB
    assert "Leak" in cell.text and "`log`" in cell.text
    assert all(each.sum() == 2**18 for each in notebook["log"])


def test_torch_tensor_is_resumed_too(notebook):
    cell = tight(notebook, "step(8)\nlog.append(torch.tensor([1.0] * 2**20).sum().item())", megabytes=7)
    assert cell.error is None and notebook["log"] == [2**20]


def test_numpy_is_never_given_the_address_of_a_moved_tensor(notebook):
    cell = "kept = torch.arange(2.0**18)\nmove_to_host(kept.untyped_storage())\n"
    cell += "log += [id(kept.untyped_storage()) in MOVED, kept.numpy()]\nstep()"
    notebook.run("from torchdebug.memory.moved import MOVED, move_to_host")
    assert tight(notebook, cell, megabytes=7).error is None and notebook["log"][0]
    assert notebook["log"][1].ctypes.data == notebook["kept"].data_ptr() and notebook["log"][1][9] == 9


def test_a_moved_tensor_reads_writes_saves_and_prints():
    tensor = torch.arange(5000.0)
    view = tensor[10:]
    moved.move_to_host(tensor.untyped_storage())
    view.add_(1)
    torch.save(tensor, saved := io.BytesIO())
    assert torch.load(io.BytesIO(saved.getvalue()))[9:11].tolist() == [9, 11] and "5.0000e+03" in repr(tensor)
    moved.move_back(tensor.untyped_storage())
    assert view[0] == 11 and not moved.MOVED


def test_a_metric_whose_hash_changes_can_be_called(notebook):
    load("torchmetrics")
    setup = SETUP + "import torchmetrics; mean = torchmetrics.MeanMetric()"
    twice(
        notebook,
        setup,
        "for _ in range(3):\n    loss = model(x[:8]).sum(); log.append(mean(loss).item()); step(8)",
    )


LOADER = "loader = torch.utils.data.DataLoader(x[:24], batch_size=4)\n"
BACKWARD = "model(x[:2]).sum().backward()"
EPOCHS = {
    "accumulating": (2, f"for _ in 'ab':\n for _ in 'abc':\n  for _ in 'ab': {BACKWARD}\n  opt.step()"),
    "a critic's loop": (
        2,
        f"for _ in 'ab':\n for _ in loader:\n  for _ in 'ab': {BACKWARD}; opt.step()",
    ),
    "one call each": (3, "def one():\n for _ in loader: step(2)\nfor _ in 'abc': one()"),
    "left early": (
        3,
        "def train():\n for _ in 'abc':\n  for _ in zip('ab', loader): step(2)\n  list(valid)\ntrain()",
    ),
    "a new iterator each step": (1, "for _ in range(5):\n next(iter(loader)); step(2)"),
    "validating inside a step": (
        2,
        "def train():\n for _ in 'ab':\n  for _ in loader: list(valid); step(2)\ntrain()",
    ),
    "a second loader": (
        2,
        "def train():\n for _ in 'ab':\n  for _ in loader: next(iter(valid)); step(2)\ntrain()",
    ),
    "restarted": (
        2,
        "it = iter(loader)\nfor _ in range(12):\n try: next(it)\n"
        " except StopIteration: next(it := iter(loader))\n step(2)",
    ),
}


@pytest.mark.parametrize("name", EPOCHS)
def test_epochs(notebook, name):
    epochs, cell = EPOCHS[name]
    notebook.run(PRELUDE + SETUP + LOADER + "valid = torch.utils.data.DataLoader(x[:8])")
    notebook.run(f"%%train_step -o report --reset never\n{cell}")
    assert notebook["report"].epochs == epochs


@pytest.mark.parametrize("is_in_run", [False, True])
def test_a_tensor_that_dlpack_has_exported_stays_where_it_is(notebook, is_in_run):
    export = "view = __import__('numpy').from_dlpack(bank)\n"
    notebook.run("import torch; bank = torch.ones(2**18)\n" + ("" if is_in_run else export))
    cell = "step()\n" + (export if is_in_run else "") + "for _ in range(3):\n    step()\n    bank += 1"
    assert "to the host" in tight(notebook, cell, megabytes=7).text
    assert notebook["view"].ctypes.data == notebook["bank"].data_ptr() and notebook["view"][9] == 4


@pytest.mark.parametrize(
    ("name", "writes", "is_resumed"),
    [("noisy", (), True), ("fill", ("x",), False), ("all_reduce", (), False)],
)
def test_a_registered_operator_is_repeated_if_it_writes_nothing(name, writes, is_resumed):
    failalloc.library()

    @torch.library.custom_op(f"torchdebug_tests::{name}", mutates_args=writes)
    def operator(x: torch.Tensor, fails: bool) -> torch.Tensor:
        noise = torch.rand(64)
        if fails and not calls:
            calls.append(failalloc.fail_after(0))
        return x + noise

    calls, x = [], torch.ones(64)
    expected = operator(x, False)
    torch.manual_seed(0)
    with nullcontext() if is_resumed else pytest.raises(torch.OutOfMemoryError), torchdebug.TrainingRun():
        assert torch.equal(operator(x, True), expected)
    assert calls


@pytest.mark.skipif(hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="this torch has its own")
def test_the_exchange_for_older_torch_refuses_another_layout(monkeypatch):
    assert old_swap.is_proven()
    monkeypatch.setattr(old_swap, "_SIZE_AT", 8)
    assert not old_swap.is_proven()


def test_a_feature_that_is_off_says_so_before_the_cell_runs(notebook, monkeypatch):
    monkeypatch.setitem(_torch_private._missing, MOVING, "Moving tensors to the host is off.")
    text = tight(notebook, "print('first line')").text
    assert text.startswith("Moving tensors to the host is off. To have it, install")

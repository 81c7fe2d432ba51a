import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from tests.support import needs_torchscript
from tests.training.faults import LOOPS, SETUP, frozen
from tests.training.test_remedies import DEEP, with_drill
from torchdebug import snapshots
from torchdebug._util.sizes import format_size

SAMPLE = Path(__file__).parents[1] / "formats" / "snapshot-v1.002.pt"
FIVE_EPOCHS = LOOPS["nested"].replace("range(2)", "range(5)")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_each_run_keeps_its_last_epochs_in_files_that_plain_torch_resumes_from(notebook, tmp_path):
    folder = tmp_path / "mes modèles"
    for _ in range(2):
        notebook.run(SETUP)
        notebook.run(f'%%train_step --reset never --snapshot-dir "{folder}"\n{FIVE_EPOCHS}')
    assert names(folder) == [f"{stem}.00{epoch}.pt" for stem in ("model-2", "model") for epoch in (3, 4, 5)]
    saved = torch.load(folder / "model-2.005.pt")
    assert (saved["version"], saved["epoch"], saved["step"]) == (1, 5, 10)
    assert frozen(saved["model"]) == frozen(notebook["model"].state_dict())
    assert frozen(saved["optimizer"]) == frozen(notebook["opt"].state_dict())


def test_the_sample_of_version_1_opens_whole():
    saved = snapshots.load(SAMPLE)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.load_state_dict(saved["model"])
    torch.optim.Adam(model.parameters()).load_state_dict(saved["optimizer"])
    assert (saved["epoch"], saved["step"], snapshots.epoch_from_filename(SAMPLE)) == (2, 4, 2)
    assert model[1].num_batches_tracked == 4


def test_a_folder_that_cannot_be_written_is_refused_before_any_code_runs(notebook, tmp_path):
    (tmp_path / "file").touch()
    cell = notebook.attempt(f"%%train_step --snapshot-dir {tmp_path / 'file'}\nran = True")
    assert "--snapshot-dir cannot write to" in cell.text and "ran" not in notebook.shell.user_ns


@contextlib.contextmanager
def restored_file_limit(resource):
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_loses_no_earlier_snapshot(notebook, tmp_path):
    resource, folder = pytest.importorskip("resource"), tmp_path / "snapshots"
    notebook.run(SETUP + "import resource")
    fill = "    if epoch == 2: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, -1))"
    with restored_file_limit(resource):
        cell = notebook.attempt(f"%%train_step --snapshot-dir {folder}\n{FIVE_EPOCHS}{fill}")
    assert "the snapshot of epoch 3 could not be written" in str(cell.error)
    assert names(folder) == ["model.001.pt", "model.002.pt"]
    assert snapshots.load(folder / "model.002.pt")["epoch"] == 2


def test_a_kill_during_a_write_loses_no_earlier_snapshot(tmp_path):
    script = f"""
import os, pathlib, torch
from torchdebug.training.output.snapshot_writer import SnapshotWriter
writer, model = SnapshotWriter(pathlib.Path({str(tmp_path)!r})), torch.nn.Linear(2, 2)
writer.write(dict(model=model), [], 1, 1)
os.fsync = lambda _: os._exit(9)
writer.write(dict(model=model), [], 2, 2)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert [snapshots.load(path)["epoch"] for path in tmp_path.glob("*.pt")] == [1]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(SAMPLE.read_bytes()[:1500]), "is truncated"),
        (lambda path: path.write_bytes(b""), "is truncated"),
        (lambda path: torch.save(nn.Linear(1, 1), path), r"holds Python objects \(.*Linear\).*whole model"),
        (lambda path: torch.save({"w": torch.ones(1)}, path, pickle_protocol=4), "pickle protocol 4"),
        (lambda path: save_file({"w": torch.ones(1)}, path), "is a safetensors file"),
        pytest.param(
            lambda path: torch.jit.script(nn.Linear(1, 1)).save(path),
            "is a TorchScript file",
            marks=needs_torchscript,
        ),
        (lambda path: torch.save(torch.load(SAMPLE) | {"version": 2}, path), "upgrade torchdebug"),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_file_that_cannot_be_loaded_says_why(tmp_path, write, message):
    write(tmp_path / "bad.pt")
    with pytest.raises(RuntimeError, match=f"bad.pt .*{message}"):
        snapshots.load(tmp_path / "bad.pt")


@pytest.mark.parametrize(
    ("name", "epoch"),
    [
        ("model.042.pt", 42),
        ("model.042", 42),
        ("run.7/model.pt", None),
        ("resnet18.pt", None),
        ("a.b.000.pt", 0),
        ("model-2.120.pt", 120),
        ("resnet50.12.pt", 12),
        ("run_2.007.pt", 7),
        ("epoch=3-val_loss=0.25.ckpt", 3),
        ("mnist-epoch=02-step=500.ckpt", 2),
        ("checkpoint_epoch_12.pth", 12),
        ("model_acc_0.93.pt", None),
        ("model_lr0.001.pt", None),
        ("val_loss=1.025.ckpt", None),
        ("best_93.45.pt", None),
        ("loss2.31.pt", None),
        ("model_10epoch_0.93.pt", None),
        ("model_mAP45.2.pth", None),
        ("model_v1.2.pt", None),
        ("unet-V2.10.ckpt", None),
        ("qwen2.5.pt", None),
        ("model_v2.007.pt", 7),
        ("bestEpoch12.pt", 12),
        ("model.042.pth.tar", 42),
    ],
)
def test_epoch_from_filename(name, epoch):
    assert snapshots.epoch_from_filename(name) == epoch


def test_a_users_own_version_is_not_ours(tmp_path):
    torch.save({"version": 3, "epoch": 1, "step": 9, "model": {}, "optimizer": {}}, tmp_path / "mine.pt")
    assert snapshots.load(tmp_path / "mine.pt")["version"] == 3


def test_epoch_from_filename_follows_links(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/last.pt").symlink_to("model.042.pt")
    (tmp_path / "best.pt").symlink_to("run/last.pt")
    (tmp_path / "loop.pt").symlink_to("loop.pt")
    assert [snapshots.epoch_from_filename(tmp_path / name) for name in ("best.pt", "loop.pt")] == [42, None]


@given(st.lists(st.floats(-60000, 60000, width=16), min_size=1, max_size=6))
def test_average_is_the_mean_of_floats_and_keeps_integers(values):
    states = [
        {"w": torch.tensor([value]).half(), "n": torch.tensor(index)} for index, value in enumerate(values)
    ]
    mean = snapshots.average(states)
    torch.testing.assert_close(
        mean["w"], torch.tensor([sum(values) / len(values)]).half(), atol=0.01, rtol=0.002
    )
    assert mean["n"] == 0 and states[0]["w"] == values[0]


def test_average_takes_snapshots_and_bare_state_dicts_and_names_mismatches(tmp_path):
    weights = torch.load(SAMPLE)["model"]
    torch.save({key: value * 3 for key, value in weights.items()}, tmp_path / "bare.pt")
    torch.testing.assert_close(
        snapshots.average([SAMPLE, tmp_path / "bare.pt"])["0.weight"], weights["0.weight"] * 2
    )
    weights["0.bias"], weights["extra"] = torch.zeros(3), weights.pop("1.bias")
    with pytest.raises(ValueError, match=r"it lacks 1.bias; it adds extra; 0.bias is \[3\], not \[2\]"):
        snapshots.average([SAMPLE, weights])


def test_an_epoch_that_was_taken_back_leaves_no_trace_in_the_report(notebook):
    notebook.run(SETUP + DEEP + "data[2:] = [(torch.randn(64, 8), torch.randint(3, (64,)))]")
    with_drill(notebook, "train(data)", "--snapshot epoch --checkpoint fit --log", 3, 6)
    report = notebook["report"]
    assert "From step 1 on, everything was checkpointed" in str(report)
    highest = max(record.peak for record in report.history)
    assert report.peak == highest == max(phase.peak or 0 for phase in report.phases)
    assert report.decisions[-1].outcome == f"succeeded, peak {format_size(highest)}"


def test_what_was_loaded_does_not_change_with_the_file(tmp_path):
    torch.save({"w": torch.ones(5000)}, tmp_path / "last.pt")
    loaded, mapped = (snapshots.load(tmp_path / "last.pt", mmap=mmap)["w"] for mmap in (False, True))
    assert torch.equal(loaded, mapped)
    del mapped
    torch.save({"w": torch.zeros(5000)}, tmp_path / "last.pt")
    assert loaded.sum() == 5000


@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "net", "generator"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_average_finds_the_weights_in_a_checkpoint(key, dtype):
    optimizer = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": []}
    rest = {"epoch": 1, "loss": torch.tensor(0.5), "optimizer": optimizer}
    mean = snapshots.average({key: {"w": torch.full((2,), value).to(dtype)}, **rest} for value in (1.0, 3.0))
    assert list(mean) == ["w"] and mean["w"].dtype == dtype and mean["w"].float().tolist() == [2, 2]


@pytest.mark.parametrize(
    "contents",
    [
        {"G": {"w": torch.ones(2)}, "D": {"w": torch.ones(2)}},
        {"G": [{"w": torch.ones(2)}], "D": torch.tensor(0.5)},
        {"G": 1, "D": 2},
    ],
)
def test_average_lists_the_keys_where_it_cannot_find_the_weights(contents):
    with pytest.raises(ValueError, match="whose keys are 'G' and 'D'"):
        snapshots.average([contents, contents])

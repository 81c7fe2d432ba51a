"""`report.layers` against the same figures taken by hand."""

import json
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.training.faults import FailAt
from torchdebug import TrainingRun
from torchdebug._util.sizes import MIB


def network():
    return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Dropout(0.0), nn.Linear(32, 4))


def flat(tensors):
    return torch.cat([each.detach().flatten() for each in tensors])


def row_of(report, module, step=1):
    [row] = [row for row in report.layers if (row["module"], row["step"]) == (module, step)]
    return row


def train(model, steps, forward=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x = torch.randn(4, 10)

    def step():
        optimizer.zero_grad()
        (forward or model)(x).square().mean().backward()
        optimizer.step()

    with TrainingRun(model, **{"reset": "never", **options}) as run:
        for _ in range(steps):
            run.step(step) if "retries" in options else step()
    assert not any("dropped" in note for note in run.report.notes)
    return run.report


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize(
    "way", ["plain", "clipped", "scaled", "scaled and clipped", "clipped first", "fused"]
)
def test_the_figures_are_those_taken_by_hand(way, batches):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=way == "fused")
    scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=way not in ("plain", "clipped"))
    inputs = torch.randn(batches, 3, 10)
    with torch.no_grad():
        hidden = model[0](inputs[0])
    before = flat(model[0].parameters())
    with TrainingRun(model, reset="never") as run:
        for x in inputs:
            scaler.scale(model(x).square().mean()).backward()
        norm = flat(each.grad for each in model[0].parameters()).norm() / scaler.get_scale()
        if way == "scaled and clipped":
            scaler.unscale_(optimizer)
        if "clipped" in way:
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        scaler.step(optimizer)
    expected = {
        "std": hidden.std(correction=0),
        "largest": hidden.abs().max(),
        "batch_std": hidden.std(0, correction=0).mean(),
        "dead": (hidden <= 0).all(0).float().mean(),
        "grad_norm": norm,
        "update_ratio": (flat(model[0].parameters()) - before).norm() / before.norm(),
    }
    row = row_of(run.report, "0")
    assert {key: row[key] for key in expected} == pytest.approx(
        {key: float(value) for key, value in expected.items()}, rel=1e-4
    )
    assert (row["name"], row["type"]) == ("model.0", "Linear")
    assert row_of(run.report, "1")["dead"] == row["dead"] > 0
    assert [row["module"] for row in run.report.layers] == ["0", "1", "3"]


def test_large_layers_are_estimated_from_samples_but_their_largest_value_is_exact():
    model = nn.Sequential(nn.Conv2d(64, 96, 3), nn.ReLU(inplace=True)).to(memory_format=torch.channels_last)
    model[0].bias.data[:24] = -9
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x = torch.randn(4, 64, 17, 17)
    x[1, 3, 5, 7] = 200
    with torch.no_grad():
        output = model[0](x)
    before = flat(model.parameters())
    with TrainingRun(model, reset="never") as run:
        model(x).mean().backward()
        optimizer.step()
    row = row_of(run.report, "0")
    assert (row["largest"], row["dead"]) == (output.abs().max(), pytest.approx(0.25, abs=0.03))
    assert row["std"] == pytest.approx(output.std().item(), rel=0.1)
    assert row["update_ratio"] == pytest.approx(
        float((flat(model.parameters()) - before).norm() / before.norm()), rel=0.3
    )


def test_few_steps_are_sampled_and_no_hook_is_put_on_a_module():
    model = network()
    model[3].forward = lambda x: hooks.append(len(model[0]._forward_hooks)) or nn.Linear.forward(model[3], x)
    hooks = []
    report = train(model, 120)
    assert sorted({row["step"] for row in report.layers}) == [1, 2, 3, 5, 10, 20, 30, 50, 100]
    assert set(hooks) == {0}


def test_sampling_changes_neither_the_weights_nor_what_checkpointing_spares():
    outcomes = []
    for checks in (True, False):
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(10, 4096), nn.ReLU(), nn.Linear(4096, 10)) for _ in range(3)]
        model = nn.Sequential(*blocks)
        report = train(model, 3, checks=checks, modules=["*"])
        outcomes.append((flat(model.parameters()).tolist(), report.spared, bool(report.layers)))
    assert outcomes[0] == (*outcomes[1][:2], True) and outcomes[1][1] and not outcomes[1][2]


def test_a_step_that_runs_again_is_sampled_once():
    expected = train(network(), 3).layers
    torch.manual_seed(0)
    with FailAt(32):
        report = train(network(), 3, retries=3)
    assert report.decisions and report.layers == expected


@pytest.mark.parametrize("reentrant", [False, True])
def test_layers_under_torchs_checkpointing_are_seen(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    row = row_of(train(Checkpointed(nn.Linear(10, 10), network()), 1), "1.3")
    assert row["std"] > 0 and row["grad_norm"] > 0


def test_compiled_layers_have_gradients_but_no_outputs():
    model = network()
    row = row_of(train(model, 2, torch.compile(model, backend="eager", fullgraph=True)), "0", 2)
    assert row["std"] is None and row["grad_norm"] > 0 and row["update_ratio"] > 0


def test_a_zero_weight_has_no_ratio_and_a_frozen_one_no_gradient():
    model = network()
    model[0].requires_grad_(False)
    for weight in model[3].parameters():
        nn.init.zeros_(weight)
    report = train(model, 1, lambda x: model(x) - 1)
    assert row_of(report, "3")["update_ratio"] is None and row_of(report, "0")["grad_norm"] is None


def test_the_json_has_null_for_a_nan(tmp_path):
    model = network()
    model[3].bias.data[0] = torch.nan
    train(model, 1).save(tmp_path / "run.json")
    saved = json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail)
    assert [row["largest"] is None for row in saved["layers"]] == [False, False, True]


def test_an_overflow_in_a_step_that_is_not_sampled_is_found_in_the_next():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    scaler = torch.amp.GradScaler("cpu")
    with TrainingRun(model, reset="never") as run:
        for step in range(1, 10):
            model[3].weight.data *= 1e5 if step == 7 else 1
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(10 * torch.randn(8, 10)), torch.randint(4, [8]))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    found = [(each.kind, each.step) for each in run.report.findings]
    assert found == [("nonfinite_loss", 7), ("float16_overflow", 8)]


@pytest.mark.cuda(simulated=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_gpu_a_sampled_step_does_not_wait_and_takes_little_memory(dtype):
    blocks = [nn.Sequential(nn.Linear(2048, 2048, device="cuda"), nn.ReLU()) for _ in range(12)]
    model = nn.Sequential(*blocks).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x = torch.zeros(4096, 2048, device="cuda", dtype=dtype)
    peaks = []
    for context in (nullcontext(), TrainingRun(checkpoint="off", reset="never")):
        torch.cuda.reset_peak_memory_stats()
        with context as run:
            for step in range(1, 32):
                torch.cuda.set_sync_debug_mode("error" if 19 <= step <= 30 else "default")
                optimizer.zero_grad()
                model(x).sum().backward()
                optimizer.step()
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] <= peaks[0] + MIB
    assert len(run.report.layers) == 7 * 24 and row_of(run.report, "11.0", 30)["grad_norm"] is not None
    assert run.report.findings == () and not any("dropped" in note for note in run.report.notes)

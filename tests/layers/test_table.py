"""`torchdebug.layers`."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchdebug
from tests.training.faults import frozen


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 50, bias=False)
        self.table = nn.Embedding(50, 8)
        self.mix = nn.Linear(8, 8).requires_grad_(False)
        self.spare = nn.Linear(2, 2)
        self.head.weight = self.table.weight

    def forward(self, ids, model=1):
        hidden = self.table(ids)
        for _ in range(model):
            hidden = F.relu(self.mix(hidden))
        return {"logits": self.head(hidden)}


def test_rows_follow_the_calls_and_count_a_tied_weight_once():
    model = Tied()
    model.mix.bias.data[:2] = -99
    ids = torch.arange(48).view(4, 12)
    table = torchdebug.layers(model, ids, model=2)
    rows = {row["module"]: row for row in json.loads(json.dumps(table.records()))}
    assert [(name, row["calls"]) for name, row in rows.items()] == [
        ("table", 1),
        ("mix", 2),
        ("spare", 0),
        ("head", 1),
    ]
    assert (table.parameters, table.trainable, table.parameter_bytes) == (478, 406, 478 * 4)
    assert (rows["head"]["tied_to"], rows["head"]["shape"], rows["head"]["output_bytes"]) == (
        "table",
        [4, 12, 50],
        9600,
    )
    assert rows["table"]["largest"] == model.table(ids).abs().max()
    assert rows["mix"]["dead"] == 0.25
    assert "Tied weights are counted once: `head` with `table`." in str(table)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_changes_nothing(mode):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(8, 4)
    before = frozen([model.state_dict(), x, torch.get_rng_state()])
    with mode():
        assert len(torchdebug.layers(model, x).rows) == 4
    assert frozen([model.state_dict(), x, torch.get_rng_state()]) == before
    assert not any(each._forward_hooks for each in model.modules())


def test_a_run_does_not_see_its_call():
    model = nn.Linear(2, 2)
    with torchdebug.TrainingRun() as run:
        torchdebug.layers(model, torch.full([2], 1e6))
        model(torch.ones(2)).sum().backward()
    assert run.report.layers[0]["largest"] < 10


def test_the_first_nan_is_pointed_out_and_names_stay_text():
    model = nn.Sequential()
    model.add_module("<b>", nn.Linear(2, 2))
    html = torchdebug.layers(model, torch.full([3, 2], torch.nan))._repr_html_()
    assert "not finite is that of <code>&lt;b&gt;</code>" in html and "<b>" not in html


def test_a_model_on_the_meta_device_has_shapes_but_no_values():
    with torch.device("meta"):
        [row] = torchdebug.layers(nn.LSTM(4, 6), torch.empty(5, 2, 4)).rows
    assert (row.module, row.shape, row.std) == ("", (5, 2, 6), None)


def test_what_is_not_a_module_is_refused():
    with pytest.raises(TypeError, match=r"as in layers\(model, x\); it got a Tensor"):
        torchdebug.layers(torch.ones(2), nn.Linear(2, 2))

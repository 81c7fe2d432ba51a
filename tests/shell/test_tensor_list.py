import torch
from torch import nn

from torchdebug.shell.tensor_list import list_tensors


def names(variables, *opened):
    return [row.name for row in list_tensors(variables, list(opened)).rows]


def test_the_batch_comes_first_however_many_weights_there_are():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(300)))
    model(torch.ones(1)).backward()
    optimizer = torch.optim.Adam(model[0].parameters())
    optimizer.step()
    variables = {"model": model, "opt": optimizer, "loss": torch.ones(()), "inputs": {"ids": torch.ones(2)}}
    assert names(variables) == ["inputs['ids']", "loss", "model", "opt"]
    assert len(names(variables, "model")) == 300
    assert names(variables, "model", "model.299")[:2] == ["model.299.weight", "model.299.weight.grad"]
    assert "opt.state[1]['exp_avg']" in names(variables, "opt")
    assert not list_tensors(variables, ["model"]).note


def test_a_long_container_is_one_row_and_says_where_it_is_cut():
    variables = {"losses": list(torch.ones(1200))}
    assert [row.label for row in list_tensors(variables, []).rows] == ["▸ losses: list, 1,200 tensors"]
    assert "Only the first 1,000 rows" in list_tensors(variables, ["losses"]).note

"""A device-side assert is never taken for a lack of memory, and its report says to restart."""

import ctypes

import torch
from torch import nn

from tests.real_gpu.machine import IS_SIMULATED
from torchdebug import TrainingRun, explain


def inject_assert(*_):
    ctypes.CDLL(None).cudasim_inject_assert(0)


def check_an_id_out_of_range():
    model = nn.Sequential(nn.Embedding(4, 64), nn.Linear(64, 64), nn.Linear(64, 1)).cuda()
    ids = torch.tensor([1, 2, 4]).cuda()
    if IS_SIMULATED:
        model[0].register_forward_hook(inject_assert)

    def step():
        loss = model(ids).sum()
        loss.backward()
        loss.item()

    try:
        with TrainingRun(model) as run:
            run.step(step)
    except RuntimeError as error:
        text = str(explain(error))
        assert "restart" in text and "out of memory" not in text.lower(), text
        assert not run.report.decisions, run.report
        return {"first error": str(error).partition("\n")[0]}
    raise AssertionError("nothing was raised")

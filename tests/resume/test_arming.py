"""Steady steps are watched where running out of memory is plausible, and on drivers that differ."""

import os

import pytest
import torch
from torch import nn

from torchdebug import TrainingRun
from torchdebug._torch_private.cuda import set_allocator_settings
from torchdebug._util.sizes import MIB
from torchdebug.memory.meter import MpsMeter

pytestmark = pytest.mark.cuda(simulated=True)

STEPS = 12


class Model(nn.Sequential):
    def __init__(self, layers=2):
        super().__init__(*(nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(layers)))

    def forward(self, x, **options):
        self.is_watched = torch._C._len_torch_dispatch_stack() > 0
        return super().forward(x)


def train(before_step=lambda step, run: None, *, layers=2, rows=64, **options):
    """Return the run, and the watched steps after the fifth. `before_step` may return keywords."""
    model, x = Model(layers).cuda(), torch.zeros(rows, 512, device="cuda")
    optimizer, watched = torch.optim.SGD(model.parameters()), []
    with TrainingRun(**{"checkpoint": "off", **options}) as run:
        for step in range(1, STEPS + 1):
            keywords = before_step(step, run) or {}
            optimizer.zero_grad()
            model(x, **keywords).sum().backward()
            optimizer.step()
            if model.is_watched and step > 5:
                watched.append(step)
    return run, watched


def block(mebibytes):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda")


def test_a_small_steady_step_is_not_watched():
    assert train()[1] == []


def test_a_step_that_takes_a_third_of_the_card_is():
    held = block(700)
    assert train()[1] == list(range(6, STEPS + 1)) and held.is_cuda


def test_the_steps_after_a_cache_reset_are():
    assert train(reset=7)[1][0] == 8


def test_the_steps_after_free_memory_has_fallen_are(simulator):
    def crowd(step, run):
        simulator.cudasim_set_foreign_mib(0, 300 if step >= 7 else 0)

    assert train(crowd)[1] == [7, 8]


def test_a_new_kind_of_call_is():
    assert train(lambda step, run: {"use_cache": True} if step == 8 else {})[1] == [8, 9]


def test_the_first_failure_may_be_in_torch_tensor():
    values = [1.0] * (8 * MIB)
    with TrainingRun() as run:
        idle = [block(25) for _ in range(78)]
        made = torch.tensor(values, device="cuda"), torch.tensor(values, device="cuda", dtype=torch.float64)
        del idle
    assert run.report.decisions[0].retried and made[1][-1:].cpu().item() == 1


def test_expandable_segments_are_given_up_where_the_driver_refuses_them(simulator):
    simulator.cudasim_refuse_mapping()
    run, _ = train(layers=40, rows=4096, checkpoint="fit", limit="512MiB")
    assert run.report.steps == STEPS and run.report.spared


def test_running_out_is_recognised_where_nvml_lists_no_processes(simulator):
    simulator.cudasim_hide_processes()
    with TrainingRun() as run:
        idle = [block(500) for _ in range(5)]
    assert run.report.moved and len(idle) == 5


@pytest.mark.parametrize("how", ["PYTORCH_ALLOC_CONF", "the setter"])
def test_the_users_allocator_settings_outlast_a_run(how):
    settings = "garbage_collection_threshold:0.6,max_split_size_mb:256"
    if how == "the setter":
        set_allocator_settings(settings)
    else:
        os.environ[how] = settings
    torch.ones(1, device="cuda")
    before = torch.cuda.memory._snapshot()["allocator_settings"]
    train(checkpoint="fit", limit="512MiB")
    assert torch.cuda.memory._snapshot()["allocator_settings"] == before
    assert before["garbage_collection_threshold"] == 0.6


def test_a_sampled_peak_is_a_lower_bound_and_suggests_no_batch(monkeypatch):
    """Apple's meter, which has no peak to read, is pointed at the simulated card."""

    class Sampling(MpsMeter):
        def __init__(self, device):
            super().__init__()
            self.device, self.name = device, str(device)

        def read(self):
            return self._sampled(torch.cuda.memory_allocated(), torch.cuda.memory_reserved())

        def capacity(self):
            return torch.cuda.mem_get_info()[1]

        def release_cache(self):
            torch.cuda.empty_cache()

    monkeypatch.setattr("torchdebug.training.state.monitor.meter_for", Sampling)
    report = train(checkpoint="all")[0].report
    assert "Peak at least" in str(report) and "would fit" not in str(report) and report.largest_batch is None

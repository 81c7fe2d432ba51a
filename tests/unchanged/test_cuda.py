"""What a program can read of the allocator, and the kernels that it gets, are the same inside a run."""

import itertools
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from torchdebug import TrainingRun
from torchdebug._torch_private.dispatch import OperationMode
from torchdebug._util.sizes import GIB, MIB

pytestmark = pytest.mark.cuda(simulated=True)

ROWS = (64, 64, 8192, 64, 4096, 8192, 64, 4096, 6000, 64)


def deep(width=512, layers=12):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(layers))).cuda()


def train(context, rows=ROWS, before_step=lambda: None):
    """Return the run, and the allocator's peak after each step."""
    model = deep()
    optimizer, peaks = torch.optim.AdamW(model.parameters()), []
    with context as run:
        for count in rows:
            before_step()
            optimizer.zero_grad()
            model(torch.zeros(count, 512, device="cuda")).square().sum().backward()
            optimizer.step()
            peaks.append(torch.cuda.max_memory_allocated())
    return run, peaks


def test_the_allocators_peak_is_the_users():
    _, plain = train(nullcontext())
    torch.cuda.reset_peak_memory_stats()
    _, ours = train(TrainingRun(checkpoint="off"))
    assert ours == sorted(ours) and ours[2:] == pytest.approx(plain[2:], abs=MIB)
    assert torch.cuda.max_memory_allocated() == ours[-1]


@pytest.mark.parametrize("mode", ["off", "all"])
def test_each_step_has_its_peak_beneath_an_older_and_higher_one(mode):
    _, true = train(TrainingRun(checkpoint=mode), before_step=torch.cuda.reset_peak_memory_stats)
    torch.empty(GIB, dtype=torch.uint8, device="cuda")
    run, _ = train(TrainingRun(checkpoint=mode))
    assert torch.cuda.max_memory_allocated() >= GIB
    assert run.report.peak == pytest.approx(max(true), rel=0.01)
    assert [row["peak"] for row in run.report.records()] == pytest.approx(true, rel=0.1)


def test_a_spike_beneath_an_older_peak_makes_the_peak_a_lower_bound():
    def spike():
        if next(steps) == 8:
            torch.empty(GIB // 2, dtype=torch.uint8, device="cuda")

    for headline in ("Peak 5", "Peak at least"):
        steps = itertools.count()
        assert headline in train(TrainingRun(), [64] * 10, spike)[0].report.headline()


def test_the_step_after_validating_in_inference_mode_is_checkpointed():
    model, x = deep(layers=24), torch.zeros(4096, 512, device="cuda")
    with TrainingRun() as run:
        for step in range(8):
            model.train()(x).sum().backward()
            if step == 5:
                with torch.inference_mode():
                    model.eval()(x)
    assert torch.cuda.max_memory_allocated() < 0.7 * run.report.plain_peak


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_weight_that_is_used_twice_takes_no_more(is_nested):
    def loss(scale):
        return (table(ids) * table(ids)).sum() * scale

    table = nn.Embedding(100_000, 512, device="cuda")
    ids, peaks = torch.zeros(8, dtype=torch.long, device="cuda"), []
    for context in (nullcontext(), TrainingRun()):
        table.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        with context:
            scale = torch.ones((), device="cuda", requires_grad=True)
            (checkpoint(loss, scale, use_reentrant=True) if is_nested else loss(scale)).backward()
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] <= peaks[0] + MIB


class Log(OperationMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def run(self, operator, args, kwargs):
        self.calls.append((operator.name, args))
        return operator.function(*args, **kwargs)


@pytest.mark.parametrize("odd", ["none", "a weight on the CPU", "a hook", "a global hook"])
def test_an_update_goes_by_buckets_only_where_nothing_can_tell(odd):
    model, temperature = deep(2048), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.AdamW([*model.parameters(), *([temperature] if "CPU" in odd else [])])
    hook = nullcontext()
    if odd == "a hook":
        hook = optimizer.register_step_post_hook(lambda *_: None)
    elif odd == "a global hook":
        hook = register_optimizer_step_pre_hook(lambda *_: None)
    with hook, TrainingRun(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            (model(torch.zeros(4, 2048, device="cuda")) * temperature).sum().backward()
            with Log() as log:
                optimizer.step()
    roots = Counter(name for name, _ in log.calls)["_foreach_sqrt"]
    assert roots > 1 if odd == "none" else roots == (0 if "CPU" in odd else 1)


def test_a_slice_of_float_logits_keeps_the_alignment_of_its_rows():
    logits = torch.zeros(1024, 50257, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    targets, shifts = torch.zeros(1019, dtype=torch.long, device="cuda"), []
    for context in (nullcontext(), TrainingRun()):
        with context:
            rows = (logits * 2).float()[5:]
            with Log() as log:
                F.cross_entropy(rows, targets)
        shifts.append([args[0].data_ptr() % 16 for name, args in log.calls if name == "_log_softmax"])
    assert len(shifts[1]) > 1 and set(shifts[1]) == set(shifts[0]) == {4}


def test_a_replay_has_the_precision_of_its_forward():
    class Precisions(Log):
        def run(self, operator, args, kwargs):
            if operator.name == "addmm":
                self.calls.append(torch.backends.cuda.matmul.fp32_precision)
            return operator.function(*args, **kwargs)

    model = deep()
    with TrainingRun(), Precisions() as log:
        torch.backends.cuda.matmul.allow_tf32 = True
        loss = model(torch.zeros(64, 512, device="cuda")).sum()
        torch.backends.cuda.matmul.allow_tf32 = False
        loss.backward()
    assert len(log.calls) > 12 and set(log.calls) == {"tf32"} and not torch.backends.cuda.matmul.allow_tf32

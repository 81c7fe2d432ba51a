"""Cross-entropy by chunks has the bits of torch's CUDA kernels, and `fit` plans around the logits."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.models import Workload
from tests.real_gpu.machine import IS_SIMULATED
from tests.real_gpu.support import assert_same, train
from torchdebug import TrainingRun

# Odd, so that rows are not aligned.
VOCABULARY = 50257


def flat(logits, targets, **options):
    return F.cross_entropy(logits.reshape(-1, VOCABULARY), targets.flatten(), **options)


def with_z_loss(logits, targets):
    return flat(logits, targets) + 1e-2 * logits.logsumexp(-1).square().mean()


def head(loss):
    def build():
        with torch.device("cuda"):
            model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, VOCABULARY))
            inputs, targets = torch.randn(4, 515, 64), torch.randint(VOCABULARY, (4, 515))
        targets[0, :100] = -100
        return Workload(model, [], lambda: loss(model(inputs), targets))

    return build


def check_forms():
    forms = {
        "16 bits": flat,
        "float": lambda logits, targets: flat(logits.float(), targets),
        "shifted sum": lambda logits, targets: flat(logits.float()[:, :-1], targets[:, 1:], reduction="sum"),
        "z-loss": lambda logits, targets: with_z_loss(logits.float(), targets),
    }
    ratios = {}
    for name, loss in forms.items():
        plain, ours = train(head(loss)), train(head(loss), checkpoint="all")
        assert_same(plain, ours, name)
        ratios[name] = round(ours.peak / plain.peak, 2)
    assert max(ratios["16 bits"], ratios["float"]) < 0.6, ratios
    return {"peak over plain": ratios}


def check_fit():
    build = head(lambda logits, targets: flat(logits.float(), targets))
    plain = train(build)
    ours = train(build, checkpoint="fit", limit=plain.peak * 2 // 3)
    assert not ours.report.decisions, ours.report
    assert_same(plain, ours, "fit")


def check_evaluation():
    work = head(flat)()

    def evaluate():
        torch.cuda.reset_peak_memory_stats()
        with torch.no_grad(), torch.autocast("cuda"):
            return work.loss(), torch.cuda.max_memory_allocated()

    plain, plain_peak = evaluate()
    with TrainingRun(work.model):
        ours, peak = evaluate()
    assert IS_SIMULATED or torch.equal(ours, plain), (ours, plain)
    assert peak < 0.6 * plain_peak, (peak, plain_peak)

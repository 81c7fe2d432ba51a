"""One rank of two. Rank 1 alone runs out of memory, and each writes whether it ended as plain training."""

import gc
import json
import os
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchdebug
from tests import failalloc
from tests.real_work.twice import digests
from tests.resume.support import limit


def sharded(model):
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model


def train(wrap, fault=None):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Dropout()) for _ in range(6)))
    layer = model[3][1]
    model, is_faulty = wrap(model), dist.get_rank() == 1
    optimizer, log = torch.optim.AdamW(model.parameters()), []
    torch.manual_seed(1 + dist.get_rank())

    def reach(phase):
        if is_faulty and len(log) == 2 and phase == fault:
            failalloc.fail_after(0)

    def in_layer(module, inputs, output):
        """Away from the collectives, in which gloo allocates and which cannot be repeated."""
        reach("forward")
        output.register_hook(lambda _: reach("backward"))

    layer.register_forward_hook(in_layer)
    optimizer.register_step_pre_hook(lambda *_: reach("update"))
    most = limit(4 if is_faulty and fault == "limit" else 1000)
    # With checks on, sampling the layers would take the failure that is meant for the step.
    options = {"limit": most, "checkpoint": "off", "reset": "never", "checks": False}
    with torchdebug.TrainingRun(**options) if fault else nullcontext() as run:
        for _ in range(4):
            x = torch.randn(512, 128)
            loss = F.mse_loss(model(x), x)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            log.append(loss.item())
    weights = [getattr(each, "to_local", each.detach)() for each in model.parameters()]
    return digests([*weights, log]), run and [each.phase for each in run.report.decisions]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    failalloc.library()
    gc.freeze()
    results = {}
    for name, wrap in (("ddp", DistributedDataParallel), ("fsdp", sharded)):
        expected, _ = train(wrap)
        for fault in sys.argv[2:]:
            values, phases = train(wrap, fault)
            results[f"{name} {fault}"] = values == expected, phases
    with open(f"{sys.argv[1]}/{dist.get_rank()}.json", "w") as file:
        json.dump(results, file)
    os._exit(0)

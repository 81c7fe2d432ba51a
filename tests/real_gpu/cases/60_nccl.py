"""DDP and the user's own collectives on NCCL. One rank is made to act as one of several."""

from dataclasses import replace
from unittest.mock import patch

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.real_gpu.machine import IS_SIMULATED
from tests.real_gpu.support import assert_recovers, fail_if_armed
from tests.real_gpu.workloads import resnet18
from torchdebug.training.distributed import ranks


class Loss(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.model, self.forward = work.model, work.loss


def wrapped():
    work = resnet18()
    # The check of the ranks' shapes needs computed values.
    model = DistributedDataParallel(Loss(work), init_sync=not IS_SIMULATED)
    return replace(work, model=model, loss=model)


def step(work, optimizer, number):
    optimizer.zero_grad()
    loss = work.loss()
    loss.backward()
    total = loss.detach().clone()
    dist.all_reduce(total)
    dist.all_reduce(total, async_op=True).wait()
    dist.broadcast(total, 0)
    dist.barrier(device_ids=[0])
    if number == 2:
        fail_if_armed()
    optimizer.step()


def check_collectives_and_a_retry():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    with patch.object(ranks, "_is_distributed", return_value=True):
        assert_recovers(wrapped, step, checkpoint="off")

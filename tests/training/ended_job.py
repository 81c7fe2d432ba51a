"""Two ranks with no launcher to stop them, of which one gets SIGTERM: `python ended_job.py RETRIES STORE`."""

import multiprocessing
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn

import torchdebug


def train(rank, retries, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters())

    def step(number):
        if number == 3 and rank == 1:
            signal.raise_signal(signal.SIGTERM)
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()

    with torchdebug.TrainingRun(model, optimizer, reset="never", retries=retries) as run:
        for number in range(5):
            run.step(step, number)


fork = multiprocessing.get_context("fork")
ranks = [fork.Process(target=train, args=(rank, int(sys.argv[1]), sys.argv[2])) for rank in range(2)]
for process in ranks:
    process.start()
for process in ranks:
    process.join(120)
    print(process.exitcode)
    process.kill()

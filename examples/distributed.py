"""One rank runs out of memory, and all of them retry the step together.

torchrun --nproc-per-node 2 examples/distributed.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import torchdebug

dist.init_process_group("gloo")
torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(16)]
model = DistributedDataParallel(nn.Sequential(*blocks, nn.Linear(64, 10)))
optimizer = torch.optim.AdamW(model.parameters())

torch.manual_seed(dist.get_rank())
batches = [(torch.randn(512, 64), torch.randint(10, (512,))) for _ in range(5)]
if dist.get_rank() == 1:
    os.environ["FAULT"] = "due"  # A variable would be rolled back, and the retry would fail too.


def rehearse_a_fault(*_: object) -> None:
    if number == 3 and os.environ.pop("FAULT", None):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")


def train_step(x: Tensor, y: Tensor) -> float:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


blocks[8].register_forward_hook(rehearse_a_fault)
number = 0
with torchdebug.TrainingRun(model, optimizer) as run:
    for _ in range(2):
        with run.epoch():
            for x, y in batches:
                number += 1
                run.step(train_step, x, y)
dist.destroy_process_group()

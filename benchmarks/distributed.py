"""What the votes cost: a DDP step with and without a run, on two ranks over gloo on loopback."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import torchdebug
from benchmarks import models
from benchmarks.timing import verdict

ROUNDS, STEPS = 9, 12


def median_seconds(step: Callable[[], object]) -> float:
    times = []
    for _ in range(STEPS):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return statistics.median(times[STEPS // 2 :])


def rank_main(rank: int, meeting: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    model = DistributedDataParallel(models.mlp(layers=16, width=512).model, bucket_cap_mb=5)
    optimizer, inputs = torch.optim.AdamW(model.parameters()), torch.randn(640, 512)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    rounds = []
    for _ in range(ROUNDS):
        plain = median_seconds(step)
        with torchdebug.TrainingRun(model, optimizer, checkpoint="off") as run:
            rounds.append((plain, median_seconds(lambda: run.step(step))))
    if rank == 0:
        print(f"DDP on two ranks, a step of {statistics.median(plain for plain, _ in rounds) * 1000:.0f} ms")
        verdict("with retries", statistics.median(ours / plain for plain, ours in rounds), 1.10)
    dist.destroy_process_group()


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (Path(folder, "meeting").as_uri(),), nprocs=2)

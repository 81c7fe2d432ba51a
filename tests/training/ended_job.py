"""A job in which a process is sent a signal: `python ended_job.py WHOM SIGNAL RETRIES PAUSE`.

WHOM is a rank, or `launcher`. The other ranks spend PAUSE seconds outside any collective at that step.
"""

import multiprocessing
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import torchdebug

whom, name, retries, pause = sys.argv[1:]
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
optimizer = torch.optim.SGD(model.parameters())


def step(number):
    print(f"step {number}", flush=True)
    if number == 3 and whom == str(dist.get_rank()):
        os.kill(os.getpid(), signal.Signals[name])
    elif number == 3 and whom == "launcher" and dist.get_rank() == 1:
        os.kill(os.getppid(), signal.Signals[name])
        time.sleep(100)
    elif number == 3:
        time.sleep(float(pause))
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()


with torchdebug.TrainingRun(model, optimizer, reset="never", retries=0):
    worker = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
    worker.start()
    worker.join()
assert worker.exitcode == -signal.SIGTERM and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

signal.signal(signal.SIGTERM, print)
with torchdebug.TrainingRun(model, optimizer, reset="never", retries=0):
    assert signal.getsignal(signal.SIGTERM) is print
assert signal.signal(signal.SIGTERM, signal.SIG_DFL) is print

with torchdebug.TrainingRun(model, optimizer, reset="never", retries=int(retries)) as run:
    for number in range(5):
        run.step(step, number)

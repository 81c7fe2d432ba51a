"""A job in which a process is sent a signal: `python ended_job.py WHOM SIGNAL RETRIES PAUSE`.

WHOM is a rank, or `launcher`. The other ranks spend PAUSE seconds outside any collective at that step.
With a pause they also catch the error, and try to stay. With `stuck` they wait where no handler can run,
and with `finalizer` where Python swallows errors.
"""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import sys
import time
from contextlib import closing

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import torchdebug

whom, name, retries, pause = sys.argv[1:]
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
optimizer = torch.optim.SGD(model.parameters())


class SlowToGo:
    def __del__(self):
        time.sleep(100)


def stick():
    lock = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(lock)


def step(number):
    print(f"step {number}", flush=True)
    if number == 3 and whom == str(dist.get_rank()):
        time.sleep(1)  # For the others to be waiting.
        os.kill(os.getpid(), signal.Signals[name])
    elif number == 3 and whom == "launcher" and dist.get_rank() == 1:
        time.sleep(1)
        launcher = psutil.Process().parent()
        for process in (launcher, *launcher.children()):  # As a scheduler does.
            process.send_signal(signal.Signals[name])
        time.sleep(100)
    elif number == 3 and pause == "stuck":
        dist.new_group()
    elif number == 3 and pause == "finalizer":
        SlowToGo()
        for _ in range(1000):
            time.sleep(0.1)
    elif number == 3:
        time.sleep(float(pause))
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()


with torchdebug.TrainingRun(model, optimizer, reset="never", retries=0):
    for delay in range(10):  # The signal may come while the worker starts, or once it is stuck.
        worker = multiprocessing.get_context("fork").Process(target=stick)
        worker.start()
        time.sleep(delay / 100)
        worker.terminate()
        worker.join()
        assert worker.exitcode == -signal.SIGTERM
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
assert signal.set_wakeup_fd(-1) == -1

with torchdebug.TrainingRun(model, optimizer, reset="never", retries=0):
    for _ in range(20):  # A handler that takes one signal, and puts back the one that it found.
        signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        ctypes.PyDLL(None).kill(os.getpid(), signal.SIGTERM)  # This keeps other threads waiting.
        time.sleep(0.01)

with closing(asyncio.new_event_loop()) as loop:
    heard = loop.create_future()
    loop.add_signal_handler(signal.SIGUSR1, heard.set_result, True)
    with torchdebug.TrainingRun(model, optimizer, reset="never", retries=0):
        signal.raise_signal(signal.SIGUSR1)
        assert loop.run_until_complete(asyncio.wait_for(heard, 30))

with torchdebug.TrainingRun(model, optimizer, reset="never", retries=0):
    assert signal.getsignal(signal.SIGTERM) is signal.signal(signal.SIGTERM, print) is signal.SIG_DFL
with torchdebug.TrainingRun(model, optimizer, reset="never", retries=0):
    assert signal.getsignal(signal.SIGTERM) is print
assert signal.signal(signal.SIGTERM, signal.SIG_DFL) is print

with torchdebug.TrainingRun(model, optimizer, reset="never", retries=int(retries)) as run:
    signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
    with closing(asyncio.new_event_loop()) as loop:
        loop.add_signal_handler(signal.SIGUSR1, print)
    for number in DataLoader(range(100), batch_size=None, num_workers=1, multiprocessing_context="fork"):
        try:
            run.step(step, number)
        except RuntimeError as error:
            if pause in ("0", "finalizer"):
                raise
            print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
            time.sleep(100)

"""Training loops to disturb, and a way to run out of memory at any operation of one."""

import random

import numpy as np
import torch

from torchdebug._torch_private.dispatch import OperationMode

SETUP = """
import collections, os, random, numpy as np, torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0); random.seed(0); np.random.seed(0)
def block():
    return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.2))
model = nn.Sequential(nn.Linear(8, 16), block(), block(), nn.Linear(16, 3))
critic = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
critic_opt = torch.optim.SGD(critic.parameters(), lr=0.01, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(opt, 2, 0.5)
scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
data = [(torch.randn(6, 8), torch.randint(3, (6,))) for _ in range(4)]
log, seen = [], 0

# A count in the environment, which no rollback restores: a fault that depends on it fires only once.
os.environ["TORCHDEBUG_TEST_CALLS"] = "0"
def next_call():
    os.environ["TORCHDEBUG_TEST_CALLS"] = str(int(os.environ["TORCHDEBUG_TEST_CALLS"]) + 1)
    return int(os.environ["TORCHDEBUG_TEST_CALLS"])
def failing_at(*calls, message="CUDA out of memory. Tried to allocate 2.00 MiB."):
    def fail(*_):
        if next_call() in calls: raise torch.OutOfMemoryError(message)
    return fail

class Meter:
    def __init__(self): self.total, self.values = 0.0, collections.deque(maxlen=3)
    def update(self, value): self.total += value; self.values.append(value)
meter = Meter()

def train_step(x, y):
    global seen
    seen += len(x)
    opt.zero_grad()
    loss = F.cross_entropy(model(x), y)
    log.append(loss.item())
    loss.backward()
    opt.step()

def train(loader):
    for x, y in loader:
        train_step(x, y)
    scheduler.step()
"""

LOOPS = {
    "plain": """
for x, y in data:
    x = x / 255 + random.random() + np.random.rand()
    seen += len(x)
    opt.zero_grad()
    loss = F.cross_entropy(model(x), y)
    log.append(loss.item())
    meter.update(loss.item())
    loss.backward()
    opt.step()
    scheduler.step()
""",
    "accumulation": """
for i, (x, y) in enumerate(data):
    loss = F.cross_entropy(model(x), y) / 2
    loss.backward()
    log.append(loss.item())
    if i % 2 == 1:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        opt.step()
        opt.zero_grad()
""",
    "zeroed in place": """
for x, y in data:
    for p in model.parameters():
        if p.grad is not None:
            p.grad.data.zero_()
    F.cross_entropy(model(x), y).backward()
    opt.step()
""",
    "autocast and scaler": """
for x, y in data:
    opt.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(model(x), y)
    scaler.scale(loss).backward()
    scaler.unscale_(opt)
    log.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
    scaler.step(opt)
    scaler.update()
""",
    "two optimizers": """
for x, y in data:
    critic_opt.zero_grad()
    fake = model(x)
    mixed = (fake.detach() * torch.rand(6, 1)).requires_grad_()
    slope, = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    (critic(fake.detach()).mean() + slope.square().mean()).backward()
    critic_opt.step()
    opt.zero_grad()
    (-critic(fake).mean()).backward()
    opt.step()
""",
    "closure": """
for x, y in data:
    def closure():
        opt.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss
    log.append(opt.step(closure).item())
""",
    "dict and generator": """
running, rng, step = torch.zeros(()), np.random.default_rng(0), 0
for batch in ({"x": x + torch.rand(8), "y": y} for x, y in data):
    step += 1
    if step == 2:
        continue
    y = batch.pop("y")
    batch["x"] *= rng.random()
    loss = F.cross_entropy(model(**{"input": batch["x"]}), y)
    running += loss.detach()
    loss.backward()
    opt.step()
    opt.zero_grad()
log += [running.item(), step]
""",
    "by hand": """
for x, y in data:
    F.cross_entropy(model(x), y).backward()
    for p in model.parameters():
        p.data -= 0.1 * p.grad
        p.grad = None
""",
    "function": "for x, y in data:\n    train_step(x, y)",
    "epochs": "for epoch in range(2):\n    train(data[:2])",
    "nested": """
for epoch in range(2):
    for x, y in data[:2]:
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        opt.step()
    scheduler.step()
""",
}


class FailAt(OperationMode):
    """Runs out of memory once, at the operation with this number. A user's mode would stop recomputing."""

    def __init__(self, number=None):
        super().__init__()
        self.number, self.count = number, 0

    def run(self, operator, args, kwargs):
        # A detach allocates nothing, and the CPU's meter makes one for each graph that earlier tests left.
        if operator.name != "detach":
            self.count += 1
            if self.count == self.number:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
        return operator.function(*args, **kwargs)


def frozen(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.detach().double().numpy().tobytes()
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    return [frozen(item) for item in value] if isinstance(value, list | tuple) else value


def state_of(notebook):
    """Everything that an undisturbed run leaves behind."""
    holders = ("model", "critic", "opt", "critic_opt", "scheduler", "scaler")
    state = {name: frozen(notebook[name].state_dict()) for name in holders}
    state["logged"] = notebook["log"], notebook["seen"], vars(notebook["meter"])
    state["random"] = frozen(torch.get_rng_state()), random.getstate(), np.random.get_state()[1].tobytes()
    return state

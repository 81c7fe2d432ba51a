"""One rank of the distributed tests. It runs the named scenarios and writes what came of each as JSON."""

import hashlib
import json
import os
import sys
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchdebug
from torchdebug.training.distributed import votes

FAULTY = 1


class Trap(nn.Module):
    """Fails once on one rank, at the given call, in forward or in backward."""

    def __init__(self, phase=None, call=None, error=torch.OutOfMemoryError):
        super().__init__()
        self.phase, self.call, self.error = phase, call, error
        os.environ["TRAP_CALLS"] = "0"  # In the environment, which no rollback restores.

    def spring(self, phase):
        if phase == self.phase and dist.get_rank() == FAULTY:
            calls = int(os.environ["TRAP_CALLS"]) + 1
            os.environ["TRAP_CALLS"] = str(calls)
            if calls == self.call or self.call == "always":
                if self.error is None:
                    os._exit(0)  # With this status torchrun sends the others no signal.
                raise self.error(
                    "CUDA out of memory. Tried to allocate 2.00 MiB." * (self.error is not ValueError)
                )

    def forward(self, x):
        self.spring("forward")
        x = x * 1
        x.register_hook(lambda _: self.spring("backward"))
        return x


def build(trap, rows=8):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.1)) for _ in range(12)
    ]
    model = nn.Sequential(*blocks[:6], trap, *blocks[6:], nn.Linear(64, 3))
    torch.manual_seed(1 + dist.get_rank())
    return model, [(torch.randn(rows, 64), torch.randint(3, (rows,))) for _ in range(6)]


def train(trap, options=None, *, rows=8, extra_call=False, **ddp):
    model, data = build(trap, rows)
    model = DistributedDataParallel(model, bucket_cap_mb=0.05, **ddp)
    optimizer, log = torch.optim.AdamW(model.parameters()), []

    def step(number, x, y):
        is_last = number % 2 == 1
        with nullcontext() if is_last else model.no_sync():
            loss = F.cross_entropy(model(x), y)
            loss.backward()
        dist.all_reduce(total := loss.detach().clone())
        if extra_call and dist.get_rank() == FAULTY:
            dist.barrier()
        log.append(total.item())
        if is_last:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            trap.spring("clipped")
            optimizer.step()
            trap.spring("updated")
            optimizer.zero_grad(set_to_none=False)

    with (
        nullcontext()
        if options is None
        else torchdebug.TrainingRun(model, optimizer, reset="never", **options) as run
    ):
        for number, batch in enumerate(data):
            step(number, *batch) if run is None else run.step(step, number, *batch)
    state = b"".join(
        tensor.numpy().tobytes() for tensor in (*model.state_dict().values(), torch.get_rng_state())
    )
    result = {"digest": hashlib.sha256(state + repr(log).encode()).hexdigest()}
    if run is not None:
        report = run.report
        result |= {
            "decisions": list(map(str, report.decisions)),
            "peaks": dict(report.other_peaks),
            "peak": report.peak,
        }
    return result


def sharded():
    from torch.distributed.fsdp import fully_shard

    model, data = build(Trap("forward", 2))
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    with torchdebug.TrainingRun(model, reset="never") as run:
        for x, y in data:
            run.step(lambda x, y: F.cross_entropy(model(x), y).backward(), x, y)


def uneven():
    model, data = build(Trap())
    model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters())
    with torchdebug.TrainingRun(model, optimizer, reset="never") as run, model.join():
        for x, y in data[: 2 + dist.get_rank()]:
            run.step(lambda x, y: (F.cross_entropy(model(x), y).backward(), optimizer.step()), x, y)
    return {"steps": run.report.steps, "peak": run.report.peak}


def without_gloo(trap):
    """One rank's connection for votes cannot start, while the job's own has."""
    interface = {"GLOO_SOCKET_IFNAME": "no-such-interface"} if dist.get_rank() == FAULTY else {}
    with patch.dict(os.environ, interface), patch.object(votes, "_TIME_TO_CONNECT", timedelta(seconds=2)):
        return train(trap, {})


def collectives(options):
    with torch.profiler.profile() as profile:
        train(Trap(), options)
    return sum(event.name.startswith("gloo:") for event in profile.events())


VIEWS = {"gradient_as_bucket_view": True}
SCENARIOS = {
    "plain": lambda: train(Trap()),
    "undisturbed": lambda: train(Trap(), {}),
    "forward 1": lambda: train(Trap("forward", 1), {}),
    "forward 3": lambda: train(Trap("forward", 3), {"checkpoint": "fit"}),
    "backward 1": lambda: train(Trap("backward", 1), {}),
    "backward 2": lambda: train(Trap("backward", 2), {}),
    "backward 4": lambda: train(Trap("backward", 4), {"checkpoint": "off"}),
    "clipped 2": lambda: train(Trap("clipped", 2), {}),
    "snapshot": lambda: train(Trap("updated", 2), {"snapshot": "step"}),
    "plain views": lambda: train(Trap(), **VIEWS),
    "backward 6 views": lambda: train(Trap("backward", 6), {}, **VIEWS),
    "memory off": lambda: train(Trap(), {"checkpoint": "off"}, rows=2048),
    "memory all": lambda: train(Trap(), {}, rows=2048),
    "collectives": lambda: {"counts": [collectives(None), collectives({"retries": 0})]},
    "uneven": uneven,
    "no gloo": lambda: without_gloo(Trap()),
    "always": lambda: train(Trap("backward", "always"), {}),
    "updated": lambda: train(Trap("updated", 2), {}),
    "bug": lambda: train(Trap("forward", 3, ValueError), {}),
    "extra call": lambda: train(Trap(), {}, extra_call=True),
    "sharded": sharded,
    "dead": lambda: train(Trap("backward", 4, None), {}),
}


def outcome(name):
    try:
        return SCENARIOS[name]()
    except Exception as error:
        kind = type(error).__name__
        return {"error": kind, "message": str(error), "report": str(torchdebug.explain(error))}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {}
    for name in sys.argv[2:]:
        print(f"scenario {name}", file=sys.stderr, flush=True)
        results[name] = outcome(name)
        Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(results))
    os._exit(0)

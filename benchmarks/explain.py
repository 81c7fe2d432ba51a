"""How long `explain` takes on enormous failures. The target is one second each.

Run it with `python -m benchmarks.explain`.
"""

import sys
import time

import torch
from torch import nn

from torchdebug import explain

TARGET_SECONDS = 1.0


def wide_model(*last):
    return nn.Sequential(*(layer for _ in range(5000) for layer in (nn.Linear(2, 2), nn.Tanh())), *last)


def shape_error_after_10000_modules():
    model = wide_model(nn.Linear(3, 1))
    model(torch.ones(1, 2))


def dtype_error_after_10000_modules():
    model = wide_model(nn.Linear(2, 1).double())
    model(torch.ones(1, 2))


def overwritten_behind_10000_modules():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.ReLU(inplace=True), wide_model())
    model(torch.ones(1, 2)).sum().backward()


def freed_graph_of_10000_modules():
    model = wide_model()
    features = model(torch.ones(1, 2))
    for _ in range(2):
        features.sum().backward()


def nan_after_10000_modules():
    model = wide_model()
    loss = model(torch.ones(1, 2)).sum() * float("nan")
    assert loss.isfinite()


def out_of_memory_beside_10000_modules():
    model = wide_model()
    model(torch.empty(1 << 50, 2))


def stack_of_3000_frames():
    model = nn.Linear(3, 1)
    for _ in range(1000):
        model = nn.Sequential(model)
    model(torch.ones(2))


def endless_recursion():
    class Again(nn.Module):
        def forward(self, x):
            return self(x)

    Again()(torch.ones(2))


def index_among_100_million():
    ids = torch.zeros(10**8, dtype=torch.int32)
    ids[0] = 9
    nn.Embedding(4, 1)(ids)


def main():
    sys.setrecursionlimit(4000)
    failures = (
        shape_error_after_10000_modules,
        dtype_error_after_10000_modules,
        overwritten_behind_10000_modules,
        freed_graph_of_10000_modules,
        nan_after_10000_modules,
        out_of_memory_beside_10000_modules,
        stack_of_3000_frames,
        endless_recursion,
        index_among_100_million,
    )
    for failure in failures:
        try:
            failure()
        except Exception as error:
            start = time.process_time()
            lines = str(explain(error)).splitlines()
            seconds = time.process_time() - start
            verdict = "ok" if seconds <= TARGET_SECONDS else "MISSED"
            print(f"{failure.__name__.replace('_', ' '):40}{seconds:6.2f} s {len(lines):4} lines  {verdict}")


if __name__ == "__main__":
    main()

"""How long `memory_report` takes in large namespaces. The target is two seconds for a million objects."""

import gc
import time

import torch

from torchdebug.memory.report import report_on
from torchdebug.memory.scopes import scopes_of

MILLION = 1_000_000


class Record:
    def __init__(self, number, parent=None):
        self.number, self.parent = number, parent


def with_graphs():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8)
    return {"losses": [layer(torch.ones(2, 1, 8)).sum() for _ in range(3000)]}


def with_parents():
    records = []
    records += (Record(number, records) for number in range(MILLION))
    return {"records": records}


NAMESPACES = {
    "nothing else": dict,
    "a million dictionaries": lambda: {"rows": [{"id": n, "tags": [n]} for n in range(MILLION)]},
    "a million instances": lambda: {"records": [Record(n) for n in range(MILLION)]},
    "a million instances in a cycle": with_parents,
    "a million variables": lambda: {f"v{n}": [n] for n in range(MILLION)},
    "a thousand lists of a thousand": lambda: {"grid": [[[n] for n in range(1000)] for _ in range(1000)]},
    "a million tensors": lambda: {"samples": [torch.empty(1) for _ in range(MILLION)]},
    "3,000 graphs": with_graphs,
}


def main():
    slowest = 0.0
    for label, make in NAMESPACES.items():
        namespace = make() | {"needle": {"train": [torch.empty(2**26)]}}
        gc.collect()
        start = time.perf_counter()
        report = report_on(scopes_of(namespace))
        found = "needle['train']" in str(report)
        seconds = time.perf_counter() - start
        slowest = max(slowest, seconds)
        print(f"{label:32} {seconds:5.2f} s  found: {found}  stopped early: {report.stopped_early}")
        del namespace
    if slowest > 2:
        raise SystemExit("over the target of two seconds")


if __name__ == "__main__":
    main()

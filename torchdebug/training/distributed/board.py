"""What ranks tell each other through the job's key-value store, which takes no collective."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TypeVar

import torch.distributed as dist

from torchdebug._exceptions import PeerFailedError
from torchdebug.reports.decision import Condition, Decision

_POLL_SECONDS = 0.01
_DIED, _TERMINATED = "died without a word", "was ended by SIGTERM"

T = TypeVar("T")


class Board:
    """The store can go away with the rank that hosts it. Then nothing is posted and nothing is found."""

    def __init__(self, store: "dist.Store") -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        run = store.add(f"torchdebug/runs/{self.rank}", 1)
        self.store = dist.PrefixStore(f"torchdebug/run/{run}", _own_connection(store))
        self.knows_fault = False

    @property
    def peers(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def post(self, topic: str, value: object) -> None:
        with suppress(RuntimeError):
            self.store.set(f"{topic}/{self.rank}", json.dumps(value))

    def collect(self, topic: str, ranks: list[int], seconds: float) -> dict[int, Any]:
        """What these ranks have posted, once all have or the time is up."""
        keys = {rank: f"{topic}/{rank}" for rank in ranks}
        with suppress(RuntimeError):
            wait_for(lambda: not keys or self.store.check(list(keys.values())), seconds)
            return {
                rank: json.loads(self.store.get(key)) for rank, key in keys.items() if self.store.check([key])
            }
        return {}

    def blame(self, rank: int, what: str) -> PeerFailedError:
        """The first fault to be posted stands, so that every rank names the same one."""
        fault = json.dumps([rank, what])
        with suppress(RuntimeError):
            fault = self.store.compare_set("fault", "", fault).decode()
        return self._error(fault)

    def blame_gone(self, rank: int) -> PeerFailedError:
        return self.blame(rank, _TERMINATED if self.collect("terminated", [rank], 0) else _DIED)

    def fault(self) -> PeerFailedError | None:
        with suppress(RuntimeError):
            return self._error(self.store.get("fault").decode()) if self.store.check(["fault"]) else None
        return None

    def post_decision(self, topic: str, decision: Decision) -> None:
        self.post(topic, asdict(decision))

    def decisions(self, topic: str, ranks: list[int], seconds: float) -> list[Decision]:
        return [
            Decision(**fields | {"conditions": tuple(Condition(**each) for each in fields["conditions"])})
            for fields in self.collect(topic, ranks, seconds).values()
        ]

    def _error(self, fault: str) -> PeerFailedError:
        self.knows_fault = True
        rank, what = json.loads(fault)
        return PeerFailedError(f"rank {rank} {what}", rank)


def _own_connection(store: "dist.Store") -> "dist.Store":
    """The job's own is locked while the main thread waits on it, as it does in `new_group`."""
    inner = store
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    return store.clone() if isinstance(inner, dist.TCPStore) else store


def is_gone(fault: PeerFailedError) -> bool:
    return str(fault).split(maxsplit=2)[-1] in (_DIED, _TERMINATED)


def wait_for(find: Callable[[], T], seconds: float) -> T:
    """It polls, and so holds no lock that a signal's handler could want."""
    deadline = time.monotonic() + seconds
    while not (found := find()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return found

"""What ranks tell each other through the job's key-value store, which takes no collective."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from torchdebug._util.exceptions import PeerFailedError
from torchdebug.reports.decision import Condition, Decision

_POLL_SECONDS = 0.01
_DIED = "died without a word"
_TERMINATED = "was ended by SIGTERM"

T = TypeVar("T")


class Fault(NamedTuple):
    rank: int
    what: str
    is_gone: bool
    """Whether the rank's process has ended, as opposed to having raised an error."""


class RankStore:
    """One run's keys in the job's store: each rank's messages by topic, and the first fault of any rank.

    The store can go away with the rank that hosts it. Then nothing is posted and nothing is found.
    """

    def __init__(self, store: "dist.Store") -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        run = store.add(f"torchdebug/runs/{self.rank}", 1)
        self.client = dist.PrefixStore(f"torchdebug/run/{run}", _own_connection(store))
        self.known_fault: Fault | None = None

    @property
    def peers(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def post(self, topic: str, value: object) -> None:
        with suppress(RuntimeError):
            self.client.set(f"{topic}/{self.rank}", json.dumps(value))

    def collect(self, topic: str, ranks: list[int], seconds: float) -> dict[int, Any]:
        """What these ranks have posted, once all have or the time is up."""
        keys = {rank: f"{topic}/{rank}" for rank in ranks}
        with suppress(RuntimeError):
            wait_for(lambda: not keys or self.client.check(list(keys.values())), seconds)
            return {
                rank: json.loads(self.client.get(key))
                for rank, key in keys.items()
                if self.client.check([key])
            }
        return {}

    def blame(self, rank: int, what: str, *, is_gone: bool = False) -> PeerFailedError:
        """The first fault to be posted stands, so that every rank names the same one."""
        fault = json.dumps(Fault(rank, what, is_gone))
        with suppress(RuntimeError):
            fault = self.client.compare_set("fault", "", fault).decode()
        return self._error(fault)

    def blame_gone(self, rank: int) -> PeerFailedError:
        return self.blame(rank, _TERMINATED if self.collect("terminated", [rank], 0) else _DIED, is_gone=True)

    def fault(self) -> PeerFailedError | None:
        with suppress(RuntimeError):
            return self._error(self.client.get("fault").decode()) if self.client.check(["fault"]) else None
        return None

    def post_decision(self, topic: str, decision: Decision) -> None:
        self.post(topic, asdict(decision))

    def decisions(self, topic: str, ranks: list[int], seconds: float) -> list[Decision]:
        return [
            Decision(**fields | {"conditions": tuple(Condition(**each) for each in fields["conditions"])})
            for fields in self.collect(topic, ranks, seconds).values()
        ]

    def _error(self, fault: str) -> PeerFailedError:
        known = self.known_fault = Fault(*json.loads(fault))
        return PeerFailedError(f"rank {known.rank} {known.what}", known.rank)


def _own_connection(store: "dist.Store") -> "dist.Store":
    """The job's own is locked while the main thread waits on it, as it does in `new_group`."""
    inner = store
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    return store.clone() if isinstance(inner, dist.TCPStore) else store


def wait_for(find: Callable[[], T], seconds: float) -> T:
    """It polls, and so holds no lock that a signal's handler could want."""
    deadline = time.monotonic() + seconds
    while not (found := find()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return found

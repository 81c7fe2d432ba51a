"""What ranks tell each other through the job's key-value store, which takes no collective."""

import json
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import torch.distributed as dist

from torchdebug._util.exceptions import PeerFailedError
from torchdebug.reports.decision import Condition, Decision

_POLL_SECONDS = 0.01


class Fault(NamedTuple):
    """Which rank made the run fail, and how."""

    rank: int
    what: str
    """The rest of a sentence that starts with `rank N`."""
    is_gone: bool
    """Whether the rank's process has ended, as opposed to having raised an error."""


class RankStore:
    """One run's keys in the job's store: each rank's messages by topic, and the first fault of any rank.

    The store can go away with the rank that hosts it. Then nothing is posted and nothing is found.
    """

    def __init__(self, store: "dist.Store") -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        # Each rank counts its own runs, so all arrive at the same prefix without waiting for each other.
        run = store.add(f"torchdebug/runs/{self.rank}", 1)
        self.client = dist.PrefixStore(f"torchdebug/run/{run}", store)
        self.known_fault: Fault | None = None

    @property
    def peers(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def post(self, topic: str, value: object) -> None:
        with suppress(RuntimeError):
            self.client.set(f"{topic}/{self.rank}", json.dumps(value))

    def collect(self, topic: str, ranks: list[int], seconds: float) -> dict[int, Any]:
        """Wait up to `seconds` for all of `ranks` to post on `topic`. Return what was posted, by rank."""
        keys = {rank: f"{topic}/{rank}" for rank in ranks}
        deadline = time.monotonic() + seconds
        with suppress(RuntimeError):
            while keys and not self.client.check(list(keys.values())) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            posted = [rank for rank in ranks if self.client.check([keys[rank]])]
            return {rank: json.loads(self.client.get(keys[rank])) for rank in posted}
        return {}

    def blame(self, rank: int, what: str, *, is_gone: bool = False) -> PeerFailedError:
        """Post a fault, and return the error for the first one posted, so that all ranks name the same."""
        fault = json.dumps(Fault(rank, what, is_gone))
        with suppress(RuntimeError):
            fault = self.client.compare_set("fault", "", fault).decode()
        return self._error(fault)

    def fault(self) -> PeerFailedError | None:
        """Return the error for the fault that some rank has posted, if any has."""
        with suppress(RuntimeError):
            if self.client.check(["fault"]):
                return self._error(self.client.get("fault").decode())
        return None

    def post_decision(self, topic: str, decision: Decision) -> None:
        self.post(topic, asdict(decision))

    def decisions(self, topic: str, ranks: list[int], seconds: float) -> list[Decision]:
        decisions = []
        for fields in self.collect(topic, ranks, seconds).values():
            fields["conditions"] = tuple(Condition(**condition) for condition in fields["conditions"])
            decisions.append(Decision(**fields))
        return decisions

    def _error(self, fault: str) -> PeerFailedError:
        known = Fault(*json.loads(fault))
        self.known_fault = known
        return PeerFailedError(f"rank {known.rank} {known.what}", known.rank)

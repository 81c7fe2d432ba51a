"""A vote before each collective, so that no rank ever waits in one that a failed rank will not join.

Note [The ranks' votes]

- Every rank casts the same sequence of ballots: one before each collective of the whole group, before the
  update, and at the end of a step and of the run. A ballot names that place. If they differ, all raise.
- A rank that has run out of memory votes so in place of its next ballot. So the others learn of it before
  they launch another collective, and every collective that has been launched can complete.
- A retry begins only after a second vote, in which every rank says that it can roll back.
- A rank that leaves posts its fault in the store before it closes its connection. The first fault stands.
- Either all ranks vote or none does. They agree on that through the store, when they connect.

Ballots go from each rank to each other on a gloo backend of their own. Unlike an all-reduce, that tells
which rank is silent, and it needs no device memory.
"""

import zlib
from collections import Counter
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.distributed import COLLECTIVES, group_timeout
from torchdebug._util.exceptions import PeerFailedError
from torchdebug.training.distributed.rank_store import RankStore

OUT_OF_MEMORY = "out of memory"
READY_TO_RETRY = "a retry"
UPDATE = "the optimizer's update"
END_OF_STEP = "the end of a step"
END_OF_RUN = "the end of the run"

_PLACES = (OUT_OF_MEMORY, READY_TO_RETRY, UPDATE, END_OF_STEP, END_OF_RUN, *COLLECTIVES)
# Gloo aborts the process if the ranks' sizes differ in these.
_SIZED = ("allreduce_", "broadcast_")
_TIME_TO_CONNECT = timedelta(seconds=20)


class Ballot(NamedTuple):
    place: int
    sizes: int


class Votes:
    """This rank's connection for votes. Making one raises `ConnectionError` on all ranks, or on none."""

    def __init__(self, store: RankStore) -> None:
        self._store = store
        self._timeout = group_timeout()
        self._backend: Any = None
        everyone = list(range(store.size))
        patience = self._timeout.total_seconds()
        # Ranks may get here far apart. Once all have, a connection that takes long will never be made.
        store.post("connecting", True)
        store.collect("connecting", everyone, patience)
        try:
            keys = dist.PrefixStore("votes", store.client)
            self._backend = dist.ProcessGroupGloo(keys, store.rank, store.size, _TIME_TO_CONNECT)
            store.post("connection error", "")
        except RuntimeError as error:
            store.post("connection error", str(error).partition("\n")[0] or repr(error))
        errors = store.collect("connection error", everyone, patience)
        if failed := [
            f"rank {rank}: {errors.get(rank, 'no answer')}" for rank in everyone if errors.get(rank) != ""
        ]:
            self.close()
            raise ConnectionError(
                f"the ranks could not connect over gloo ({failed[0]}); set GLOO_SOCKET_IFNAME"
            )

    def close(self) -> None:
        """Peers that wait in a vote, or come to one later, fail at once and look at the store."""
        self._backend = None

    def cast(self, place: str, tensors: object = None) -> list[int]:
        """Returns the ranks that ran out of memory. Raises `PeerFailedError` if one is gone or elsewhere."""
        shapes = (
            [(each.numel(), each.dtype) for each in tensors]
            if place in _SIZED and isinstance(tensors, list)
            else ()
        )
        ballots = self._exchange(Ballot(_PLACES.index(place), zlib.crc32(repr(shapes).encode())))
        if failed := [rank for rank, ballot in enumerate(ballots) if _PLACES[ballot.place] == OUT_OF_MEMORY]:
            return failed
        if len(set(ballots)) > 1:
            raise self._out_of_step(ballots)
        return []

    def _exchange(self, own: Ballot) -> list[Ballot]:
        store = self._store
        if self._backend is None:
            raise store.fault() or PeerFailedError("the ranks have parted", store.rank)
        with unobserved():
            ballots = [torch.tensor(own, device="cpu") for _ in range(store.size)]
            pending = []
            lost = []
            for peer in store.peers:
                try:
                    pending.append((peer, self._backend.recv([ballots[peer]], peer, 0)))
                    pending.append((peer, self._backend.send([ballots[store.rank]], peer, 0)))
                except RuntimeError as error:
                    lost.append((peer, str(error)))
            while pending and not lost:
                try:
                    pending[0][1].wait(self._timeout)
                    del pending[0]
                except RuntimeError as error:
                    lost.append((pending[0][0], str(error)))
            if not lost:
                return [Ballot(*ballot.tolist()) for ballot in ballots]
        pending.clear()
        peer, reason = lost[0]
        # A rank that leaves on purpose has posted the fault first, so that one stands.
        raise store.blame(peer, "did not answer in time") if "Timed out" in reason else store.blame_gone(peer)

    def _out_of_step(self, ballots: list[Ballot]) -> PeerFailedError:
        (usual, count), *_ = Counter(ballots).most_common()
        odd = next(rank for rank, ballot in enumerate(ballots) if ballot != usual)
        its, theirs = (_PLACES[ballot.place].strip("_") for ballot in (ballots[odd], usual))
        if 2 * count <= len(ballots) and usual.place > ballots[odd].place:
            # With no majority, the one in a collective is the one that made an extra call.
            odd, its, theirs = ballots.index(usual), theirs, its
        what = (
            f"reached {its} with tensors of another size"
            if its == theirs
            else f"reached {its}, and another rank {theirs}"
        )
        return self._store.blame(
            odd, f"is out of step: it {what}; every rank must make the same collective calls"
        )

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
    """What a rank is about to do."""

    place: int
    """An index into `_PLACES`."""
    sizes: int
    """A checksum of the sizes and dtypes of the tensors that it will send."""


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
        for rank in everyone:
            if problem := errors.get(rank, "no answer"):
                self.close()
                raise ConnectionError(
                    f"the ranks could not connect over gloo (rank {rank}: {problem}); set GLOO_SOCKET_IFNAME"
                )

    def close(self) -> None:
        """Peers that wait in a vote, or come to one later, fail at once and look at the store."""
        self._backend = None

    def cast(self, place: str, tensors: object = None) -> list[int]:
        """Vote, and return the ranks that ran out of memory.

        Raises `PeerFailedError` if a rank is gone, or is at another place.
        """
        shapes = []
        if place in _SIZED and isinstance(tensors, list):
            shapes = [(tensor.numel(), tensor.dtype) for tensor in tensors]
        ballots = self._exchange(Ballot(_PLACES.index(place), zlib.crc32(repr(shapes).encode())))
        if failed := [rank for rank, ballot in enumerate(ballots) if _PLACES[ballot.place] == OUT_OF_MEMORY]:
            return failed
        if len(set(ballots)) > 1:
            raise self._out_of_step(ballots)
        return []

    def _exchange(self, own: Ballot) -> list[Ballot]:
        """Send `own` to every peer, and return all the ballots in the order of the ranks."""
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
        if "Timed out" in reason:
            raise store.blame(peer, "did not answer in time")
        raise store.blame(peer, "died without a word", is_gone=True)

    def _out_of_step(self, ballots: list[Ballot]) -> PeerFailedError:
        """Blame the rank whose ballot differs from the most common one."""
        usual, count = Counter(ballots).most_common(1)[0]
        odd = next(ballot for ballot in ballots if ballot != usual)
        has_majority = 2 * count > len(ballots)
        if not has_majority and usual.place > odd.place:
            # Collectives come last in `_PLACES`, and the rank in one has made an extra call.
            usual, odd = odd, usual
        what = f"reached {_PLACES[odd.place].strip('_')}"
        if odd.place == usual.place:
            what += " with tensors of another size"
        else:
            what += f", and another rank {_PLACES[usual.place].strip('_')}"
        return self._store.blame(
            ballots.index(odd), f"is out of step: it {what}; every rank must make the same collective calls"
        )

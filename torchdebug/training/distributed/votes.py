"""A vote before each collective, so that no rank ever waits in one that a failed rank will not join.

Ballots go from each rank to each other on a gloo backend of their own. Unlike an all-reduce, that tells
which rank is silent, and it needs no device memory.
"""

import zlib
from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchdebug._exceptions import PeerFailedError
from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.distributed import COLLECTIVES, group_timeout
from torchdebug.training.distributed.board import Board

OUT_OF_MEMORY, READY_TO_RETRY = "out of memory", "a retry"
UPDATE, END_OF_STEP, END_OF_RUN = "the optimizer's update", "the end of a step", "the end of the run"

_PLACES = (OUT_OF_MEMORY, READY_TO_RETRY, UPDATE, END_OF_STEP, END_OF_RUN, *COLLECTIVES)
# Gloo aborts the process if the ranks' sizes differ in these.
_SIZED = ("allreduce_", "broadcast_")


class Ballot(NamedTuple):
    place: int
    sizes: int


class Votes:
    def __init__(self, board: Board) -> None:
        self._board = board
        store = dist.PrefixStore("votes", board.store)
        self._backend: Any = dist.ProcessGroupGloo(store, board.rank, board.size, group_timeout())

    def close(self) -> None:
        """Peers that wait in a vote, or come to one later, fail at once and look at the board."""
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
        board = self._board
        if self._backend is None:
            raise board.fault() or PeerFailedError("the ranks have parted", board.rank)
        with unobserved():
            ballots = [torch.tensor(own, device="cpu") for _ in range(board.size)]
            pending, lost = [], []
            for peer in board.peers:
                try:
                    pending.append((peer, self._backend.recv([ballots[peer]], peer, 0)))
                    pending.append((peer, self._backend.send([ballots[board.rank]], peer, 0)))
                except RuntimeError as error:
                    lost.append((peer, str(error)))
            while pending and not lost:
                try:
                    pending[0][1].wait()
                    del pending[0]
                except RuntimeError as error:
                    lost.append((pending[0][0], str(error)))
            if not lost:
                return [Ballot(*ballot.tolist()) for ballot in ballots]
        pending.clear()
        peer, reason = lost[0]
        # A rank that leaves on purpose has posted the fault first, so that one stands.
        raise board.blame(peer, "did not answer in time") if "Timed out" in reason else board.blame_gone(peer)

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
        return self._board.blame(
            odd, f"is out of step: it {what}; every rank must make the same collective calls"
        )

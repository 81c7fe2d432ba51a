"""This rank's coordination with the others. Outside torch.distributed every method does nothing.

With `find_unused_parameters` and `no_sync`, a rollback forgets which parameters the step's earlier batches
used. That matters only for a parameter that no later batch uses.
"""

import logging
from collections import deque
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchdebug._torch_private import distributed as fence
from torchdebug._torch_private import unavailable
from torchdebug._torch_private.process_group import LOST_PEER, default_store
from torchdebug._util.exceptions import PeerFailedError
from torchdebug.errors.module_stack import failing_module
from torchdebug.reports.decision import Decision
from torchdebug.training.distributed.rank_store import RankStore
from torchdebug.training.distributed.termination import Termination
from torchdebug.training.distributed.votes import END_OF_RUN, OUT_OF_MEMORY, READY_TO_RETRY, Votes

# A failed rank waits this long for the others to raise too, since torchrun ends them all once one exits.
_PARTING_SECONDS = 5
_DECISION_SECONDS = 60
# When a whole job is stopped, its ranks get their signals within this time.
_SIGNAL_SECONDS = 2
_MOST_WORKS = 1024


class PeerOutOfMemory(BaseException):
    """Unwinds a healthy rank's step. Not an Exception, so that it gets past the user's own handlers."""


class Ranks:
    """Coordinates one run with the same run on the other ranks.

    It votes before each collective, agrees on retries, and at the end works out which rank is at fault. It
    joins the others at the first distributed model or collective that it sees. See Note [The ranks' votes].
    """

    def __init__(self, *, retries: bool) -> None:
        self.peaks: tuple[tuple[str, int], ...] = ()
        self._wants_votes = retries and not unavailable(fence.RETRYING_TOGETHER)
        self._store: RankStore | None = None
        self._votes: Votes | None = None
        self._why_no_votes: str | None = None
        self._termination: Termination | None = None
        self._undo = ExitStack()
        self._is_watching = False
        self._has_side_channels = False
        self._is_sharded = False
        self._is_launching = False
        self._models: WeakSet[DistributedDataParallel] = WeakSet()
        self._unsettled: list[DistributedDataParallel] = []
        self._works: deque[Any] = deque(maxlen=_MOST_WORKS)
        self._failed: list[int] = []
        """The ranks that have run out of memory in this attempt."""
        self._round = 0

    @property
    def rank(self) -> int | None:
        """None unless this run is one of several that work together."""
        return None if self._store is None else self._store.rank

    def start(self) -> None:
        if self._wants_votes and not self._is_watching and _is_distributed():
            self._is_watching = True
            self._undo.enter_context(fence.watching_collectives(self._before_collective, self._launched))

    def stop(self) -> None:
        self._stop_watching()
        if self._termination is not None:
            self._termination.close()

    def meet(self, model: nn.Module) -> None:
        if not _is_distributed():
            return
        wrapped = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
        self._models.update(wrapped)
        self._is_sharded |= fence.is_sharded(model)
        if wrapped or self._is_sharded:
            self.start()
            self._join()

    def before_unit(self) -> None:
        if self._votes is not None and not self._is_uneven():
            for model in self._models:
                fence.settle_buckets(model)
            self._unsettled = [model for model in self._models if not fence.has_final_buckets(model)]

    def shared_weights(self) -> list[Tensor]:
        """Those whose gradients the reducer overwrites."""
        return [each for model in self._models for each in model.parameters()] if self._votes else []

    def vote(self, place: str, tensors: object = None) -> None:
        """Wait until all ranks are here, or raise because one never will be."""
        if self._votes is not None and not self._is_uneven():
            self._failed = self._failed or self._votes.cast(place, tensors)
            if self._failed:
                raise PeerOutOfMemory
            while self._works and self._works[0].is_completed():  # Each holds its tensors.
                self._works.popleft()

    def obstacle(self, step: int) -> str | None:
        """Why the ranks cannot retry together, as far as this one can tell."""
        if self._store is None:
            return None
        if self._votes is None:
            return self._why_no_votes or unavailable(fence.RETRYING_TOGETHER)
        if self._is_launching:
            return "a collective failed on this rank after the others had entered it"
        if reason := next(filter(None, map(fence.why_not_rewindable, self._models)), None):
            return reason
        if self._is_sharded:
            return "a sharded model, such as FSDP's, cannot be rolled back exactly"
        if self._is_uneven():
            return "under DDP's join(), a rank that has finished takes no steps"
        if self._has_side_channels:
            return "the run uses subgroups, send or recv, which ranks cannot leave together"
        if any(map(fence.has_stateful_hook, self._models)):
            return "DDP's communication hook keeps state of its own"
        is_static_start = step <= 2 and any(model.static_graph for model in self._models)
        if is_static_start or any(map(fence.has_final_buckets, self._unsettled)):
            return "DDP was still laying out its buckets"
        return None

    def agree_to_retry(self) -> str | None:
        """Called by each rank that can roll back. Returns why another cannot."""
        if self._votes is None:
            return None
        try:
            self._failed = self._failed or self._votes.cast(OUT_OF_MEMORY)
            self._votes.cast(READY_TO_RETRY)
        except PeerFailedError as error:
            return str(error)
        return None

    def refuse_retry(self, reason: str) -> PeerFailedError:
        assert self._store is not None
        what = f"ran out of memory, and rank {self._store.rank} cannot roll back: {reason}"
        return self._store.blame(self._failed[0], what)

    def failure(self) -> PeerFailedError:
        """Why a retry that this rank was ready for is off."""
        assert self._store is not None
        return self._store.blame(self._failed[0], "ran out of memory")

    def rewind(self) -> None:
        while self._works:
            self._works.popleft().wait()
        if self._votes:
            for model in self._models:
                fence.reset_reducer(model)

    def share(self, own: Decision | None) -> list[Decision]:
        """The decisions of all ranks that ran out of memory. This ends the attempt."""
        if self._store is None or not self._failed:
            return [] if own is None else [own]
        failed, self._failed, self._round = self._failed, [], self._round + 1
        if own is not None:
            self._store.post_decision(f"decision/{self._round}", own)
        others = [rank for rank in failed if rank != self._store.rank]
        found = self._store.decisions(f"decision/{self._round}", others, _DECISION_SECONDS)
        return sorted([*found, *([own] if own else [])], key=lambda decision: decision.rank or 0)

    def leave(self, error: BaseException | None, step: int, peak: int) -> PeerFailedError | None:
        """Returns the error to raise in place of `error`, if another rank is at fault."""
        self._stop_watching()
        if (store := self._store) is None or (termination := self._termination) is None:
            return None
        termination.hold()
        store.post("peak", peak)
        fault = self._fault(store, termination, error, step)
        if self._votes is not None:
            self._votes.close()
        store.post("left", True)
        if fault is not None and store.known_fault is not None and store.known_fault.is_gone:
            termination.await_launcher()
        elif error is not None or fault is not None:
            store.collect("left", store.peers, _PARTING_SECONDS)
        else:
            peaks = store.collect("peak", list(range(store.size)), _PARTING_SECONDS * (store.rank == 0))
            self.peaks = tuple((f"rank {rank}", size) for rank, size in peaks.items())
        return fault

    def _stop_watching(self) -> None:
        self._undo.close()
        self._works.clear()

    def _part(self) -> None:
        """SIGTERM is about to end this rank. If the others were not sent one too, they are to name it."""
        store = self._store
        assert store is not None
        store.post("terminated", True)
        store.post("left", True)
        if len(store.collect("left", store.peers, _SIGNAL_SECONDS)) < len(store.peers):
            store.blame_gone(store.rank)
            if self._votes is not None:  # They can read the store only while the rank that hosts it lives.
                self._votes.close()
                store.collect("left", store.peers, _PARTING_SECONDS)

    def _fault(
        self, store: RankStore, termination: Termination, error: BaseException | None, step: int
    ) -> PeerFailedError | None:
        if isinstance(error, PeerFailedError):
            return error
        try:
            if error is None:
                self.vote(END_OF_RUN)
                return None
            if isinstance(error, RuntimeError) and any(words in str(error) for words in LOST_PEER):
                if self._votes is not None and store.fault() is None:
                    self._votes.cast(END_OF_RUN)  # To learn who is gone.
                return termination.await_fault()
        except PeerFailedError as found:
            return found
        except PeerOutOfMemory as unwinding:
            error = unwinding
        if isinstance(error, PeerOutOfMemory):
            return self.refuse_retry("it was outside its training step")
        where = f" in {module}" if (module := failing_module(error)) else ""
        summary = str(error).partition("\n")[0]
        store.blame(store.rank, f"failed{where} at step {step}: {type(error).__name__}: {summary}")
        return None

    def _is_uneven(self) -> bool:
        """Then ranks do not all come to the same places, and cannot vote."""
        return any(map(fence.allows_uneven_inputs, self._models))

    def _join(self) -> None:
        if self._store is None and (job_store := default_store()) is not None:
            self._store = RankStore(job_store)
            self._termination = Termination(self._store, self._part)
            try:
                self._votes = Votes(self._store) if self._wants_votes else None
            except ConnectionError as error:
                self._why_no_votes = str(error)
                if self._store.rank == 0:
                    logging.getLogger("torchdebug").warning("Steps will not be retried: %s.", error)

    def _before_collective(self, name: str, involves_all: bool, tensors: object) -> None:
        if involves_all:
            self._join()
            self.vote(name, tensors)
        else:
            self._has_side_channels = True
        self._is_launching = True

    def _launched(self, work: Any) -> None:
        self._is_launching = False
        # A sharded model is never rolled back, and gloo never calls its reduce-scatters complete.
        if work is not None and self._votes is not None and not self._is_sharded:
            self._works.append(work)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

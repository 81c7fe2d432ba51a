"""This rank's coordination with the others. Outside torch.distributed every method does nothing.

With `find_unused_parameters` and `no_sync`, a rollback forgets which parameters the step's earlier batches
used. That matters only for a parameter that no later batch uses.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchdebug._torch_private import distributed as fence
from torchdebug._torch_private import unavailable
from torchdebug._torch_private.distributed import LOST_PEER, default_store
from torchdebug._util.exceptions import PeerFailedError
from torchdebug.errors.module_stack import failing_module
from torchdebug.reports.decision import Decision
from torchdebug.training.distributed.rank_store import RankStore
from torchdebug.training.distributed.votes import END_OF_RUN, OUT_OF_MEMORY, READY_TO_RETRY, Votes
from torchdebug.training.events import Actor

# A failed rank waits this long for the others to raise too, since torchrun ends them all once one exits.
_PARTING_SECONDS = 5
_DECISION_SECONDS = 60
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
        self._undo = ExitStack()
        self._is_watching = False
        self._has_side_channels = False
        self._is_sharded = False
        self._is_launching = False
        """Whether a collective has been voted on, and the call that starts it has not returned."""
        self._models: WeakSet[DistributedDataParallel] = WeakSet()
        self._unsettled: list[DistributedDataParallel] = []
        """The models whose gradient buckets DDP had not finally laid out when this step began."""
        self._works: deque[Any] = deque(maxlen=_MOST_WORKS)
        """The handles of the collectives that may still be running."""
        self._failed: list[int] = []
        """The ranks that have run out of memory in this attempt."""
        self._round = 0

    @property
    def rank(self) -> int | None:
        """None unless this run is one of several that work together."""
        return None if self._store is None else self._store.rank

    def start(self) -> None:
        """Begin to vote before each collective."""
        if self._wants_votes and not self._is_watching and _is_distributed():
            self._is_watching = True
            self._undo.enter_context(fence.watching_collectives(self._before_collective, self._launched))

    def stop(self) -> None:
        self._undo.close()
        self._works.clear()

    def meet(self, model: nn.Module) -> None:
        """Take note of a model of the run, and join the other ranks if it is distributed."""
        if not _is_distributed():
            return
        wrapped = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
        self._models.update(wrapped)
        self._is_sharded |= fence.is_sharded(model)
        if wrapped or self._is_sharded:
            self.start()
            self._join()

    def before_unit(self) -> None:
        """Have DDP lay out its gradient buckets now, since a step that does so cannot be retried."""
        if self._votes is not None and not self._is_uneven():
            for model in self._models:
                fence.settle_buckets(model)
            self._unsettled = [model for model in self._models if not fence.has_final_buckets(model)]

    def shared_weights(self) -> list[Tensor]:
        """Return the parameters whose gradients DDP overwrites in backward, which a retry must restore."""
        if self._votes is None:
            return []
        return [parameter for model in self._models for parameter in model.parameters()]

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
        for model in self._models:
            if reason := fence.why_not_rewindable(model):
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
        """Vote that this rank can roll back. Return why another cannot, or None if all can."""
        if self._votes is None:
            return None
        try:
            self._failed = self._failed or self._votes.cast(OUT_OF_MEMORY)
            self._votes.cast(READY_TO_RETRY)
        except PeerFailedError as error:
            return str(error)
        return None

    def refuse_retry(self, reason: str) -> PeerFailedError:
        """Tell the others that this rank cannot roll back, and return the error to raise."""
        assert self._store is not None
        what = f"ran out of memory, and rank {self._store.rank} cannot roll back: {reason}"
        return self._store.blame(self._failed[0], what)

    def failure(self) -> PeerFailedError:
        """Return the error to raise when this rank could have retried, but another could not."""
        assert self._store is not None
        return self._store.blame(self._failed[0], "ran out of memory")

    def rewind(self) -> None:
        """Wait for the running collectives, and make DDP forget the backward that failed."""
        while self._works:
            self._works.popleft().wait()
        if self._votes:
            for model in self._models:
                fence.reset_reducer(model)

    def share(self, own: Decision | None) -> list[Decision]:
        """End the attempt: post this rank's decision, and return those of all that ran out of memory."""
        decisions = [] if own is None else [own]
        if self._store is None or not self._failed:
            return decisions
        others = [rank for rank in self._failed if rank != self._store.rank]
        self._failed = []
        self._round += 1
        topic = f"decision/{self._round}"
        if own is not None:
            self._store.post_decision(topic, own)
        decisions += self._store.decisions(topic, others, _DECISION_SECONDS)
        return sorted(decisions, key=lambda decision: decision.rank or 0)

    def leave(self, error: BaseException | None, step: int, peak: int) -> PeerFailedError | None:
        """End the run on this rank. If another is at fault, return the error to raise in place of `error`."""
        self.stop()
        store = self._store
        if store is None:
            return None
        store.post("peak", peak)
        fault = self._find_fault(store, error, step)
        if self._votes is not None:
            self._votes.close()
        store.post("left", True)
        if error is None and fault is None:
            seconds = _PARTING_SECONDS if store.rank == 0 else 0  # Only rank 0 prints the peaks.
            peaks = store.collect("peak", list(range(store.size)), seconds)
            self.peaks = tuple((f"rank {rank}", size) for rank, size in peaks.items())
        elif store.known_fault is not None and not store.known_fault.is_gone:
            store.collect("left", store.peers, _PARTING_SECONDS)
        return fault

    def _find_fault(self, store: RankStore, error: BaseException | None, step: int) -> PeerFailedError | None:
        """Return the error that names another rank. If this rank is at fault, post that and return None."""
        if isinstance(error, PeerFailedError):
            return error
        try:
            if error is None:
                self.vote(END_OF_RUN)
                return None
            if isinstance(error, RuntimeError) and any(words in str(error) for words in LOST_PEER):
                if self._votes is not None and store.fault() is None:
                    self._votes.cast(END_OF_RUN)  # To learn who is gone.
                return store.fault()
        except PeerFailedError as found:
            return found
        except PeerOutOfMemory as unwinding:
            error = unwinding
        if isinstance(error, PeerOutOfMemory):
            return self.refuse_retry("it was outside its training step")
        module = failing_module(error)
        where = f" in {module}" if module else ""
        summary = str(error).partition("\n")[0]
        store.blame(store.rank, f"failed{where} at step {step}: {type(error).__name__}: {summary}")
        return None

    def _is_uneven(self) -> bool:
        """Return whether DDP's `join()` is in use. Ranks then take different steps, and cannot vote."""
        return any(map(fence.allows_uneven_inputs, self._models))

    def _join(self) -> None:
        """Connect to the other ranks, once."""
        if self._store is not None:
            return
        job_store = default_store()
        if job_store is None:
            return
        self._store = RankStore(job_store)
        if not self._wants_votes:
            return
        try:
            self._votes = Votes(self._store)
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


class Membership(Actor):
    def __init__(self, ranks: Ranks, known_models: Callable[[], list[nn.Module]]) -> None:
        self._ranks = ranks
        self._known_models = known_models
        self._is_running = False

    @contextmanager
    def around_run(self) -> Iterator[None]:
        try:
            self._start()
            yield
        finally:
            self._is_running = False
            self._ranks.stop()

    def model_found(self, model: nn.Module) -> None:
        if self._is_running:
            self._ranks.meet(model)

    def _start(self) -> None:
        """This is apart from `around_run`, whose variables would keep a model alive for the whole run."""
        self._is_running = True
        self._ranks.start()
        for model in self._known_models():
            self._ranks.meet(model)

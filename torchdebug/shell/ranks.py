"""Under torch.distributed, one rank gets the prompt and the others wait for it.

They agree through the job's key-value store rather than a collective. A store has no timeout to outlast,
and a rank that never comes holds no one up for more than a moment.

A "meeting" is one stop of the ranks, and the prefix of its keys. Each rank adds itself to `arrived`, with how
much it wants the prompt. The first to decide writes the winner to `owner`, who sets `over` on leaving.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch.utils.data import get_worker_info

from torchdebug._torch_private.distributed import LOST_PEER, collectives_so_far, default_store
from torchdebug._util.exceptions import PeerFailedError
from torchdebug._util.oom import chain
from torchdebug._util.text import plain_message

_POLL = 0.05
_HEARTBEAT = 1.0
_GIVEN_UP_FOR_DEAD = 120.0
_WAIT_FOR_OTHERS = 2.0
_WAIT_FOR_THE_CULPRIT = 15.0
_ANOTHERS_FAULT = (*LOST_PEER, "Timed out waiting")

# How much a rank wants the prompt; the lowest wins.
_EAGER, _RELUCTANT, _UNWILLING = range(3)

_visits: Counter[str] = Counter()


@dataclass(frozen=True)
class Job:
    """This process's place in a distributed job, and the store that all ranks share."""

    store: "dist.Store"
    rank: int
    size: int

    def read(self, key: str) -> str:
        return self.store.get(key).decode() if self.store.check([key]) else ""

    def swap(self, key: str, expected: str, wanted: str) -> str:
        """Set `key` to `wanted` if it holds `expected`, atomically. Return what it holds afterwards."""
        return self.store.compare_set(key, expected, wanted).decode()


def current_job() -> Job | None:
    """Return the job, or None unless this process is one of several ranks."""
    if not dist.is_available() or get_worker_info() is not None:
        return None
    prefix = f"torchdebug/shell/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    with suppress(RuntimeError, KeyError, ValueError):
        # torchrun's own store is there before init_process_group and after destroy_process_group.
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            rank = int(os.environ["RANK"])
            size = int(os.environ["WORLD_SIZE"])
            address = os.environ["MASTER_ADDR"]
            port = int(os.environ["MASTER_PORT"])
            store = dist.TCPStore(address, port, timeout=timedelta(seconds=10)) if size > 1 else None
        elif dist.is_initialized():
            store = default_store()
            rank = dist.get_rank()
            size = dist.get_world_size()
        else:
            return None
        if store is not None and size > 1:
            return Job(dist.PrefixStore(prefix, store), rank, size)
    return None


@contextmanager
def turn(job: Job, *, can_prompt: bool, error: BaseException | None) -> Iterator[bool]:
    """Yield whether this rank has the prompt. The others first wait until that one has left the block."""
    meeting = _name_meeting(error)
    willingness = _EAGER if error is None else _willingness(error, job.rank)
    patience = _WAIT_FOR_OTHERS if willingness == _EAGER else _WAIT_FOR_THE_CULPRIT
    try:
        owner = _elect(job, meeting, willingness if can_prompt else _UNWILLING, patience)
    except RuntimeError:  # The store went with the rank that hosted it, so this one is on its own.
        yield can_prompt and willingness == _EAGER
        return
    if owner == job.rank:
        with _holding_the_terminal(job, meeting):
            yield True
    else:
        if owner is not None:
            _wait_while_alive(job, lambda: job.store.check([f"{meeting}/over"]))
        yield False


def _name_meeting(error: BaseException | None) -> str:
    """A name that ranks share if they stop at the same point, even where others stopped alone before."""
    place = f"shell/{collectives_so_far()}" if error is None else "post-mortem"
    _visits[place] += 1
    return f"{place}/{_visits[place]}"


def _willingness(error: BaseException, rank: int) -> int:
    """Return how much this rank wants the post-mortem: less, the likelier it is that another is at fault."""
    for link in chain(error):
        if isinstance(link, PeerFailedError):
            return _EAGER if link.rank == rank else _UNWILLING
        message = plain_message(link)
        is_about_a_peer = isinstance(link, RuntimeError) and any(
            words in message for words in _ANOTHERS_FAULT
        )
        if is_about_a_peer or isinstance(link, dist.DistError):
            return _RELUCTANT
    return _EAGER


def _elect(job: Job, meeting: str, willingness: int, patience: float) -> int | None:
    """Return the rank that gets the prompt, or None if none wants it. Waits up to `patience` seconds."""
    job.store.append(f"{meeting}/arrived", f"{willingness}:{job.rank} ")  # type: ignore[attr-defined]
    deadline = time.monotonic() + patience
    while not (owner := job.read(f"{meeting}/owner")):
        arrived = [tuple(map(int, entry.split(":"))) for entry in job.read(f"{meeting}/arrived").split()]
        best_willingness, best_rank = min(arrived)
        is_unbeatable = best_willingness == _EAGER and best_rank == 0
        if is_unbeatable or len(arrived) >= job.size or time.monotonic() > deadline:
            if best_willingness == _UNWILLING:
                return None
            return int(job.swap(f"{meeting}/owner", "", str(best_rank)))
        time.sleep(_POLL)
    return int(owner)


@contextmanager
def _holding_the_terminal(job: Job, meeting: str) -> Iterator[None]:
    """Lock the terminal, which ranks at other meetings share, and send a heartbeat to those that wait."""
    over = threading.Event()

    def beat() -> None:
        with suppress(RuntimeError):
            while not over.wait(_HEARTBEAT):
                job.store.add("heartbeat", 1)

    _wait_while_alive(job, lambda: job.swap("terminal", "", meeting) == meeting)
    heart = threading.Thread(target=beat, name="torchdebug heartbeat", daemon=True)
    heart.start()
    try:
        yield
    finally:
        over.set()
        heart.join()
        with suppress(RuntimeError):
            job.store.set("terminal", "")
            job.store.set(f"{meeting}/over", "yes")


def _wait_while_alive(job: Job, is_done: Callable[[], bool]) -> None:
    """Wait until `is_done()`, or until the heartbeat of the rank at the prompt stops or the store is gone."""
    beats = 0
    heard = time.monotonic()
    with suppress(RuntimeError):
        while not is_done() and time.monotonic() - heard < _GIVEN_UP_FOR_DEAD:
            if (latest := job.store.add("heartbeat", 0)) != beats:
                beats = latest
                heard = time.monotonic()
            time.sleep(_POLL)

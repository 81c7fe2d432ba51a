"""Turning the stop button into a request to pause, wherever that is safe."""

import ast
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from types import FrameType
from weakref import WeakSet

from torchdebug._introspect.frames import Frame, is_users
from torchdebug._introspect.handlers import catches, handlers_around, nodes_in_scope
from torchdebug._torch_private.training import (
    has_persistent_workers,
    loader_iterator_types,
    worker_processes_of,
)
from torchdebug.memory.census import among, family
from torchdebug.training.run import Run
from torchdebug.training.watch.hooks import Hooks

_PAUSING = "Pausing before the next update. Interrupt again to stop the run."

_forked_in_a_run: WeakSet[BaseProcess] = WeakSet()
"""These workers ignore the signal for as long as they live, which may be into a later run."""


class Interrupts:
    """The handler of SIGINT while a cell trains. The first one asks for a pause, and the second interrupts.

    A notebook sends the signal to every process of the kernel's group. Workers that are forked during a run
    inherit this handler and ignore it. Any others die, and a run that needs them cannot go on.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._process = os.getpid()
        self._is_active = False
        self._older_workers: set[BaseProcess] = set()

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Handle the signal inside the block, unless the user has a handler of their own."""
        if signal.getsignal(signal.SIGINT) not in (signal.default_int_handler, self):
            yield
            return
        self._older_workers = set(_workers())
        try:
            self._stream = sys.stderr  # Now, before the run can redirect it.
            self._is_active = True
            signal.signal(signal.SIGINT, self)
            yield
        finally:
            # A trainer may put this handler back later, so from now on it acts as the default one.
            self._is_active = False
            if signal.getsignal(signal.SIGINT) is self:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            _forked_in_a_run.update(filter(self._ignores_signal, _workers()))

    def __call__(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        if os.getpid() != self._process:
            return
        pauser = self._run.pauser
        assert pauser is not None
        if pauser.is_requested or not self._may_pause(frame):
            pauser.is_requested = False
            raise KeyboardInterrupt
        if self._has_lost_workers():
            self._say("Not pausing: the interrupt has also ended this run's worker processes.")
            raise KeyboardInterrupt
        pauser.request()
        self._say(_PAUSING)

    def _say(self, sentence: str) -> None:
        with suppress(RuntimeError):  # The signal came in the middle of another write to a terminal.
            print(f"\n{sentence}", file=self._stream, flush=True)

    def _may_pause(self, frame: FrameType | None) -> bool:
        """Before any training, as during a download, there is nothing to lose by interrupting."""
        steps = self._run.state.steps
        is_training = steps.activity > 0 and not steps.is_stopped
        is_alone = self._run.progress().rank is None
        is_at_prompt = Hooks.active is None
        return self._is_active and not is_at_prompt and is_training and is_alone and not _is_awaited(frame)

    def _has_lost_workers(self) -> bool:
        """The signal's victims may have exited by now or not, so go by how they were started."""
        return not all(map(self._ignores_signal, self._needed_workers()))

    def _ignores_signal(self, worker: BaseProcess) -> bool:
        return worker in _forked_in_a_run or (_was_forked(worker) and worker not in self._older_workers)

    def _needed_workers(self) -> set[BaseProcess]:
        """Return all workers, except those of a leftover `iter(loader)` that the run has not used."""
        needed = set(_workers())
        for iterator in among(gc.get_objects(), family(*loader_iterator_types())):
            if has_persistent_workers(iterator) or self._run.loaders.has_drawn_from(iterator):
                needed.update(worker_processes_of(iterator))
            else:
                needed.difference_update(worker_processes_of(iterator))
        return needed


def _workers() -> list[BaseProcess]:
    """Return the children that multiprocessing has started. A manager ignores the signal by itself."""
    children = multiprocessing.active_children()
    return [each for each in children if "Manager" not in each.name]


def _was_forked(worker: BaseProcess) -> bool:
    if type(worker) is multiprocessing.Process:
        return multiprocessing.get_start_method() == "fork"
    return type(worker).__name__ == "ForkProcess"


def _is_awaited(frame: FrameType | None) -> bool:
    """Return whether an `except` in the user's own code would catch an interrupt that was raised here."""
    while frame is not None:
        if is_users(frame) and frame.f_code.co_exceptiontable:
            place = Frame(frame, frame.f_lineno, frame.f_lasti)
            handlers: list[ast.ExceptHandler] = [each for _, each in handlers_around(nodes_in_scope(place))]
            if any(catches(handler, place, KeyboardInterrupt) for handler in handlers):
                return True
        frame = frame.f_back
    return False

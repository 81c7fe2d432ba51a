"""A training cell that can be set aside in the middle, so that other cells run, and be taken up again.

The cell runs in a greenlet, which is a stack of its own on the kernel's thread. Pausing switches back to the
magic, which ends the cell. `%resume` switches in again.
"""

import contextvars
import operator
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import islice
from traceback import walk_stack
from types import FrameType

from greenlet import getcurrent, greenlet
from IPython.core.interactiveshell import InteractiveShell

from torchdebug._introspect.frames import Frame, library_of, traceback_of
from torchdebug._util.interpreter import drop_copied_locals, is_function, read_locals
from torchdebug._util.text import listed
from torchdebug.memory.failures import clear_frames
from torchdebug.memory.reset import reset_caches
from torchdebug.notebook.interrupts import Interrupts
from torchdebug.notebook.pause_magic import RunPaused, paused_cells
from torchdebug.shell.debug_shell import CellStopped
from torchdebug.training.pausing.paused import Paused
from torchdebug.training.run import Run
from torchdebug.watched.baseline import Baseline

_HINT = "Look with torchdebug.paused() or %debug_shell. %resume goes on; another training cell ends this run."
_NATIVE_FRAMES = 256
_TOO_LATE = "The cell ended before another update, so there was nothing left to pause."


class PausableCell:
    """The host of a run's pauses. `names` are those of the variables that the cell's own code uses."""

    run: Run

    def __init__(self, shell: InteractiveShell, names: frozenset[str]) -> None:
        self.frames: RunPaused | None = None
        """While paused: an exception whose traceback has the paused frames, for `%debug_shell`."""
        self.on_going_on: list[Callable[[], None]] = []
        """Called once, when this pause is over."""
        self._shell = shell
        self._names = names
        self._interrupts: Interrupts | None = None
        self._streams = sys.stdout, sys.stderr
        self._context = contextvars.copy_context()

    @property
    def batch(self) -> object:
        return None if Paused.current is None else Paused.current.batch

    def start(
        self,
        run: Run,
        execute: Callable[[], object],
        around_each_part: Callable[[], AbstractContextManager[object]],
        *,
        pauses_on_interrupt: bool,
    ) -> object:
        """Call `execute`, and return its result or raise `RunPaused`.

        `around_each_part` is entered for each stretch that the cell runs: up to a pause, and after it.
        """
        __tracebackhide__ = True
        self.run = run
        self._around_each_part = around_each_part
        if pauses_on_interrupt:
            self._interrupts = Interrupts(run)
        self._greenlet = greenlet(_below_native_frames(execute))
        self._greenlet.gr_context = getcurrent().gr_context
        return self._switch_in(self._greenlet.switch)

    def resume(self, steps: int | None) -> object:
        """Go on, for `steps` steps or to the end. Return the cell's result or raise `RunPaused`."""
        __tracebackhide__ = True
        assert self.run.pauser is not None
        if steps is not None:
            self.run.pauser.pause_after(steps)
        return self._switch_in(partial(self._greenlet.switch, contextvars.copy_context()))

    def stop(self) -> None:
        """Raise KeyboardInterrupt where the run is paused, and give back the memory that it held."""
        assert self.run.pauser is not None
        self.run.pauser.never_again()
        step = self.run.state.steps.count + 1
        handler = signal.getsignal(signal.SIGINT)
        try:
            self._switch_in(partial(self._greenlet.throw, KeyboardInterrupt))
        except (KeyboardInterrupt, SystemExit) as error:  # Lightning turns an interrupt into an exit.
            clear_frames(error)
        finally:
            signal.signal(signal.SIGINT, handler)  # It also ignores any further ones.
        reset_caches()
        print(f"The run that was paused in step {step:,} has ended.")

    def wait(self, paused: Paused) -> None:
        """Switch out of the greenlet, and return when the run is resumed."""
        frames = _frames_from(sys._getframe())
        baseline = Baseline(self._variables(paused, frames))
        namespace = self._shell.user_ns
        variables = {name: namespace.get(name) for name in sorted(self._names)}
        self.frames = RunPaused(paused.headline()).with_traceback(traceback_of(frames))
        try:
            paused_cells[self._shell] = self
            with self._notebooks_streams():
                assert self._greenlet.parent is not None
                context = self._greenlet.parent.switch()
        finally:
            del paused_cells[self._shell]
            self._let_go_of(frames)
        self._adopt(context)
        rebound = [name for name, value in variables.items() if namespace.get(name) is not value]
        changes = baseline.restore([f"the cell's variables ({listed(rebound)})"] if rebound else [])
        if changes:
            print(changes, file=self._streams[0])  # The run may have redirected its own output.

    def _switch_in(self, switch: Callable[[], object]) -> object:
        __tracebackhide__ = True
        self._greenlet.parent = getcurrent()
        self._streams = sys.stdout, sys.stderr
        with ExitStack() as stack:
            stack.enter_context(self._around_each_part())
            if self._interrupts is not None:
                stack.enter_context(self._interrupts.handled())
            value = switch()
        if self.frames is not None:
            raise RunPaused(f"{self.frames}\n{_HINT}")
        if self.run.pauser is not None and self.run.pauser.is_requested:
            raise CellStopped(_TOO_LATE)
        return value

    def _variables(self, paused: Paused, frames: list[Frame]) -> dict[str, object]:
        """Return all that leads to the run's models, optimizers and generators, the best names first."""
        variables: dict[str, object] = dict(self.run.state.models.named())
        variables["the paused optimizer"] = paused.optimizer
        for name, value in self._shell.user_ns.items():
            if not name.startswith("_"):
                variables.setdefault(name, value)
        for number, frame in enumerate(frames):
            if is_function(frame.code) and frame.library != "torchdebug":
                variables |= {f"{name} ({number})": value for name, value in read_locals(frame.live).items()}
        return variables

    @contextmanager
    def _notebooks_streams(self) -> Iterator[None]:
        """Undo any redirection of output that the run has made, as rich's progress bars do."""
        redirected = {
            name: getattr(sys, name)
            for name, usual in zip(("stdout", "stderr"), self._streams, strict=True)
            if getattr(sys, name) is not usual
        }
        sys.stdout, sys.stderr = self._streams
        try:
            yield
        finally:
            vars(sys).update(redirected)

    def _adopt(self, context: contextvars.Context) -> None:
        """Take on what the resuming cell has set, such as the kernel's note of where output goes.

        The greenlet keeps its own context, as only there can the run reset the variables that it has set.
        """
        for variable, value in context.items():
            if variable not in self._context or self._context[variable] is not value:
                variable.set(value)
        self._context = context

    def _let_go_of(self, frames: list[Frame]) -> None:
        self.frames = None
        while self.on_going_on:
            self.on_going_on.pop()()
        for frame in frames:
            drop_copied_locals(frame.live)


def _below_native_frames(function: Callable[[], object]) -> Callable[[], object]:
    """Return a function that calls `function` under many C frames, and no more Python ones.

    For each C++ error torch walks up to 64 native frames. Those above a greenlet's start belong to the cell
    that started it, and once that has ended, walking them crashes the process.
    """
    results: Iterator[object] = map(operator.call, [function])
    for _ in range(_NATIVE_FRAMES):
        results = islice(results, None)
    return partial(next, results)


def _frames_from(innermost: FrameType) -> list[Frame]:
    """Return the greenlet's frames, outermost first, down to the last that is not ours."""
    frames = [Frame(frame, line, frame.f_lasti) for frame, line in walk_stack(innermost)]
    while frames and library_of(frames[0].live) in ("torchdebug", "contextlib"):
        frames.pop(0)
    return frames[::-1]

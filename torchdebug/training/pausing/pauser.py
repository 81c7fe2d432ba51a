"""Decides when a run pauses: on request, after some steps, or at a breakpoint."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from torch.optim import Optimizer

from torchdebug._torch_private.compiler import inside_compiled_code
from torchdebug._torch_private.graph import running_node
from torchdebug._torch_private.training import Backward
from torchdebug.training.events import Actor, Around, Call
from torchdebug.training.observers.records import StepFigures
from torchdebug.training.pausing.outputs import OutputWatch
from torchdebug.training.pausing.paused import Live, Paused
from torchdebug.training.pausing.rate import RateChanges
from torchdebug.training.state import RunState
from torchdebug.training.watch.calls import StepCalls

_CLEARING = "To pause for this no more, call torchdebug.paused().clear_breakpoints()."
_SKIPPED = "The GradScaler skips this update, as the gradients are not finite."


class Host(Protocol):
    """Whatever gives the user control during a pause: a notebook's cells, or a prompt."""

    def wait(self, paused: Paused) -> None:
        """Return when the run is to go on, or raise to end it. The run is suspended meanwhile."""

    def stop(self) -> None:
        """Make `wait` raise."""


class Pauser(Actor):
    """`pausing` returns the context in which the run is while paused."""

    def __init__(
        self,
        state: RunState,
        calls: StepCalls,
        figures: StepFigures,
        host: Host,
        pausing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        bounds = state.options.output_bounds
        self.is_requested = False
        self._outputs = OutputWatch(bounds, state.models)
        self._state = state
        self._calls = calls
        self._figures = figures
        self._host = host
        self._pausing = pausing
        self._watches_outputs = bool(bounds)
        self._break_steps = set(state.options.break_steps)
        self._resumed_until: int | None = None
        self._is_over = False
        self._has_passed_a_bound = False
        self._rates = RateChanges()

    def request(self) -> None:
        """Pause before the next update. A signal handler may call this."""
        self.is_requested = True
        self._calls.is_wanted = True

    def pause_after(self, steps: int) -> None:
        """While paused: go on for this many steps, and then pause again."""
        self._resumed_until = self._state.steps.count + 1 + steps
        self._calls.is_wanted = True

    def never_again(self) -> None:
        """For a run that has been stopped, whose code may catch that and go on."""
        self._is_over = True

    def around_call(self, call: Call) -> Around:
        if self._watches_outputs and call.is_outermost and call.is_training:
            return self._outputs.around(call.module)
        return None

    def check_backward(self, backward: Backward) -> None:
        if not self._state.models.has_optimizer():
            self._pause_if_due(None)

    def before_update(self, optimizer: Optimizer) -> None:
        self._rates.before_update(optimizer)

    def check_update(self, optimizer: Optimizer) -> None:
        self._pause_if_due(optimizer)

    def update_skipped(self, optimizer: Optimizer) -> None:
        self._pause_if_due(optimizer, is_skipped=True)

    def rewound(self) -> None:
        self._outputs.forget_step()

    def run_ended(self, error: BaseException | None) -> None:
        if error is not None:
            return
        for glob in self._outputs.never_seen():
            self._state.log.note(
                f"--break {glob!r} saw no output: its modules were compiled, or were not called in training."
            )
        for step in sorted(self._break_steps):
            self._state.log.note(f"--break {step} was not reached.")

    def _clear_breakpoints(self) -> None:
        self._break_steps.clear()
        self._watches_outputs = False

    def _pause_if_due(self, optimizer: Optimizer | None, *, is_skipped: bool = False) -> None:
        # An update inside backward or inside compiled code has frames around it that cannot be set aside.
        if self._is_over or inside_compiled_code() or running_node() is not None:
            return
        step = self._state.steps.count + 1
        reasons = self._outputs.check()
        has_gone_far_enough = self._resumed_until is not None and step >= self._resumed_until
        if not (reasons or self.is_requested or has_gone_far_enough or step in self._break_steps):
            return
        if reasons and self._has_passed_a_bound:
            reasons.append(_CLEARING)
        self._has_passed_a_bound |= bool(reasons)
        self._break_steps.discard(step)
        self._resumed_until = None
        if is_skipped:
            reasons.append(_SKIPPED)
        loss, grad_norm = self._figures.so_far()
        live = Live(
            models=self._state.models.trained(),
            optimizer=optimizer,
            calls=self._calls.calls,
            rates=self._rates,
            stop=self._host.stop,
            clear_breakpoints=self._clear_breakpoints,
        )
        self._pause(Paused(live, step, loss, grad_norm, " ".join(reasons)))

    def _pause(self, paused: Paused) -> None:
        self._calls.is_wanted = False
        try:
            with self._pausing():
                Paused.current = paused
                self.is_requested = False
                self._host.wait(paused)
        finally:
            Paused.current = None
            paused.close()

"""Patches torch for the length of a run, and turns what it sees into events, whoever's loop is running.

`_torch_private/patches.py` lists all that a run changes in torch. All is restored, however the run ends.

No event is published while something else traces or transforms. See Note [Stepping aside].
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchdebug._introspect.scripted import restore_message
from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private import patches, unavailable
from torchdebug._torch_private import training as fence
from torchdebug._torch_private.compiler import COMPILED
from torchdebug._torch_private.dispatch import (
    last_failure,
    outlasting_inference_mode,
    without_our_modes,
)
from torchdebug._torch_private.formulas import with_plain_derivatives, with_plain_operators
from torchdebug._torch_private.gradients import SHAPES, watching_clipping
from torchdebug._torch_private.graph import ORDER
from torchdebug._torch_private.storages import SPARSE
from torchdebug._torch_private.transforms import aside_from_tracing, is_transformed
from torchdebug.training.events import Call, Subscriber, Subscribers
from torchdebug.training.state import RunState
from torchdebug.training.state.models import devices_of, is_stateless
from torchdebug.training.state.steps import BACKWARD, FORWARD, REST
from torchdebug.training.watch.optimizers import OptimizerHooks
from torchdebug.training.watch.scaling import ScalerHooks

_Returned = Callable[[Any], Any]

_DEEPEST = 3
_FEATURES = (fence.MODULE_CALLS, fence.BACKWARD, COMPILED, ORDER, SHAPES, SPARSE)


class Hooks:
    """Sees module calls, backward and updates on the thread that installed it.

    For each it first moves the run's `Steps` on, and then tells the subscribers.
    """

    active: "Hooks | None" = None

    def __init__(self, state: RunState, subscribers: Subscribers) -> None:
        self.wants_calls = False
        """Read at every module call, so that those which no one wants cost next to nothing."""
        self._state = state
        self._steps = state.steps
        self._models = state.models
        self._subscribers = subscribers
        self._of_submodules: list[Subscriber] = []
        self._thread: int | None = None
        self._in_call = False
        self._in_backward = False
        self._optimizer_hooks = OptimizerHooks(state, subscribers, self._is_ours, self._is_watching)
        self._scaler_hooks = ScalerHooks(state.steps, subscribers, self._is_ours)

    @contextmanager
    def installed(self) -> Iterator[None]:
        for reason in filter(None, map(unavailable, _FEATURES)):
            self._state.log.note(reason)
        with ExitStack() as stack:
            stack.callback(self._deactivate)
            Hooks.active = self
            self.wants_calls = True
            self._thread = threading.get_ident()
            stack.enter_context(aside_from_tracing())
            stack.enter_context(outlasting_inference_mode())
            stack.enter_context(with_plain_operators())
            stack.enter_context(fence.watching_calls(self))
            stack.enter_context(fence.watching_backward(self._around_backward))
            stack.enter_context(fence.watching_data(self._data_taken, self._data_replaced))
            stack.enter_context(self._optimizer_hooks.installed())
            stack.enter_context(self._scaler_hooks.installed())
            stack.enter_context(watching_clipping(self._gradients_measured))
            yield

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside the block torch is as it is without us, and the run sees and times nothing.

        On another thread than the run's it does nothing, as the run goes on meanwhile.
        """
        if not self._is_watching():
            yield
            return
        thread = self._thread
        in_backward = self._in_backward
        with ExitStack() as stack:
            stack.enter_context(self._steps.not_timed())
            for actor in self._subscribers.actors:
                context = actor.around_suspension()
                if context is not None:
                    stack.enter_context(context)
            stack.enter_context(self._state.monitor.suspended())
            stack.enter_context(without_our_modes())
            stack.enter_context(patches.lifted())
            try:
                Hooks.active = None
                self._thread = None
                self._in_backward = False
                yield
            finally:
                Hooks.active = self
                self._thread = thread
                self._in_backward = in_backward

    def around_call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> AbstractContextManager[_Returned] | None:
        """Return the context in which this call of a module is to run, or None if it is of no interest."""
        if is_transformed():
            return None
        if not self._is_ours():
            if self._in_call and torch.is_grad_enabled() and next(module.children(), None) is not None:
                self._models.runs_on_threads = True
            return None
        if not self._in_call:
            # After --max-steps the rest of the cell may evaluate. A backward would end it.
            return None if self._steps.is_stopped else self._outermost(module, args, kwargs)
        return self._inner(
            Call(module, args, kwargs, is_outermost=False, is_training=torch.is_grad_enabled())
        )

    def forked(self) -> None:
        """Stop watching in a forked child, such as a DataLoader's worker."""
        subscribers = self._subscribers
        self._deactivate()
        self._state.monitor.rest()
        if self._state.monitor.meter.name == "cpu":
            self._state.monitor.close()
        for each in subscribers:
            each.forked()

    @contextmanager
    def _outermost(self, module: nn.Module, args: Any, kwargs: Any) -> Iterator[_Returned]:
        steps = self._steps
        is_training = _is_training(module, (args, kwargs))
        if is_training:
            if self._models.note_training(module):
                self._select_devices(devices_of(module))
            steps.activity += 1
            steps.begin()
            if not steps.is_around_loop:
                steps.enter(FORWARD)
        elif not torch.is_grad_enabled() and self._models.has_trained(module):
            steps.evaluate(is_certain=not module.training)
        elif not (torch.is_grad_enabled() or module.training) and self._models.awaits_training(module):
            self._evaluate_untrained(devices_of(module)[0])
        try:
            self._in_call = True
            self.wants_calls = False
            call = Call(module, args, kwargs, is_outermost=True, is_training=is_training)
            with _entered(self._subscribers, call):
                self._of_submodules = [
                    each for each in self._subscribers if is_training and each.wants_submodules
                ]
                self.wants_calls = bool(self._of_submodules)
                yield partial(self._returned, call)
        except RuntimeError as error:
            restore_message(error, last_failure())
            raise
        finally:
            self._in_call = False
            self.wants_calls = self._is_ours()

    @contextmanager
    def _inner(self, call: Call) -> Iterator[_Returned]:
        with _entered(self._of_submodules if call.is_training else (), call):
            yield partial(self._layer_returned, call)

    def _layer_returned(self, call: Call, result: Any) -> Any:
        for each in self._of_submodules:
            each.layer_returned(call, result)
        return result

    def _returned(self, call: Call, result: Any) -> Any:
        self._layer_returned(call, result)
        for each in self._subscribers:
            each.call_returned(result)
        return result

    @contextmanager
    def _around_backward(self, backward: fence.Backward) -> Iterator[None]:
        is_nested = self._in_backward
        wanted = self.wants_calls
        if is_transformed() or not self._is_watching():
            yield
            return
        if not is_nested:
            self._before_backward(backward)
        with ExitStack() as stack:
            for each in self._subscribers:
                context = each.around_backward(backward, is_nested=is_nested)
                if context is not None:
                    stack.enter_context(context)
            stack.enter_context(with_plain_derivatives(backward.roots))
            try:
                # A scope that opened in backward would break other libraries' recomputation.
                self._in_backward = True
                self.wants_calls = False
                yield
            finally:
                self._in_backward = is_nested
                self.wants_calls = wanted
        if not is_nested:
            self._after_backward(backward)

    def _after_backward(self, backward: fence.Backward) -> None:
        steps = self._steps
        if not backward.accumulates:  # `torch.autograd.grad`, as for a gradient penalty, is part of forward.
            steps.enter(FORWARD)
            return
        steps.enter(REST)
        for each in self._subscribers:
            each.after_backward(backward)
        for actor in self._subscribers.actors:
            actor.check_backward(backward)
        steps.backward_ended()

    def _before_backward(self, backward: fence.Backward) -> None:
        self._steps.activity += 1
        self._select_devices([root.device for root in backward.roots if isinstance(root, Tensor)][:1])
        if not self._in_call:
            self._steps.begin()
        if backward.accumulates:
            self._models.note_backward(backward.roots)
        self._scaler_hooks.undo_scaling(backward)
        for each in self._subscribers:
            each.before_backward(backward)
        self._steps.enter(BACKWARD)

    def _gradients_measured(self, gradients: Sequence[Tensor], norm: Tensor) -> None:
        if self._is_ours():
            for each in self._subscribers:
                each.gradients_measured(gradients, norm)

    def _data_taken(self, tensor: Tensor, data: Tensor) -> None:
        for actor in self._subscribers.actors:
            actor.data_taken(tensor, data)

    def _data_replaced(self, tensor: Tensor, data: Tensor) -> None:
        for actor in self._subscribers.actors:
            actor.data_replaced(tensor, data)

    def _evaluate_untrained(self, device: torch.device) -> None:
        """Note an evaluation that comes before any training.

        The model may yet move, or be only a teacher, so its device is no more than a better guess.
        """
        if self._state.monitor.guess(device):
            self._device_selected(has_changed=True)
        if self._state.monitor.meter.device == device:
            self._steps.evaluate(is_certain=True)

    def _select_devices(self, devices: Sequence[torch.device]) -> None:
        has_changed = self._state.monitor.select(devices)
        if has_changed is not None:
            self._device_selected(has_changed=has_changed)

    def _device_selected(self, *, has_changed: bool) -> None:
        if has_changed:
            self._steps.forget_evaluations()
        for each in self._subscribers:
            each.device_selected(has_changed=has_changed)

    def _deactivate(self) -> None:
        Hooks.active = None
        self.wants_calls = False
        self._thread = None
        self._subscribers = Subscribers()
        self._optimizer_hooks.deactivate()

    def _is_ours(self) -> bool:
        return threading.get_ident() == self._thread

    def _is_watching(self) -> bool:
        """Return whether this is the run's thread or its backward, which torch may run on other threads."""
        return self._is_ours() or self._in_backward


def _is_training(module: nn.Module, inputs: object) -> bool:
    """Return whether this call trains something. Losses, transforms and frozen encoders on data do not."""
    if not torch.is_grad_enabled() or is_stateless(module):
        return False
    has_graph = any(each.requires_grad for each in tensors_in(inputs, _DEEPEST))
    return has_graph or any(each.requires_grad for each in module.parameters())


@contextmanager
def _entered(subscribers: Iterable[Subscriber], call: Call) -> Iterator[None]:
    with ExitStack() as stack:
        for each in subscribers:
            context = each.around_call(call)
            if context is not None:
                stack.enter_context(context)
        yield


def outside_any_run() -> AbstractContextManager[None]:
    """Suspend the active run, if there is one."""
    return nullcontext() if Hooks.active is None else Hooks.active.suspended()


def _after_fork() -> None:
    if Hooks.active is not None:
        Hooks.active.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

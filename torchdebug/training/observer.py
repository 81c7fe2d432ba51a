"""Seeing module calls, backward and optimizer updates as they happen, whoever's loop makes them."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchdebug._introspect.scripted import restore_message
from torchdebug._torch_private import training as fence
from torchdebug._torch_private import unavailable
from torchdebug._torch_private.compiler import COMPILED, never_compiled
from torchdebug._torch_private.dispatch import last_failure
from torchdebug._torch_private.sequence import ORDER
from torchdebug._torch_private.storages import SPARSE
from torchdebug.recompute.kept import any_inputs, protect
from torchdebug.recompute.saved import plain_storage
from torchdebug.training import events
from torchdebug.training.activations import ActivationSurvey

if TYPE_CHECKING:
    from torchdebug.training.engine import Run


class Observer:
    """Patches torch while it is installed, and tells the run what happens on the run's own thread."""

    active: "Observer | None" = None

    def __init__(self, run: "Run") -> None:
        self.run = run
        self.wants_calls = False
        self._survey: ActivationSurvey | None = ActivationSurvey()
        self._thread: int | None = None
        self._in_call = self._in_scope = self._in_backward = False
        self._stepping: Optimizer | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        for reason in filter(
            None, map(unavailable, (fence.MODULE_CALLS, fence.BACKWARD, COMPILED, ORDER, SPARSE))
        ):
            self.run.record.note(reason)
        with ExitStack() as stack:
            stack.callback(self.stand_down)
            Observer.active, self.wants_calls, self._thread = self, True, threading.get_ident()
            stack.enter_context(fence.watching_calls(self))
            stack.enter_context(fence.watching_backward(self._around_backward))
            stack.enter_context(fence.watching_data(self._data_taken, self._data_replaced))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            stack.enter_context(fence.patched(GradScaler, "step", self._scaled(GradScaler.step)))
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        thread, self._thread = self._thread, None
        try:
            yield
        finally:
            self._thread = thread

    def stand_down(self) -> None:
        Observer.active, self.wants_calls, self._thread = None, False, None

    def forget_update(self) -> None:
        self._stepping = None

    def around_call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> AbstractContextManager[object] | None:
        if not self._is_ours():
            return None
        if not self._in_call:
            return self._outermost(module, args, kwargs)
        return self._inner(module, args, kwargs) if torch.is_grad_enabled() else None

    @contextmanager
    def _outermost(self, module: nn.Module, args: Any, kwargs: Any) -> Iterator[None]:
        is_training = events.before_call(self.run, module, args)
        try:
            self._in_call = True
            self.wants_calls = is_training and (self._survey is not None or bool(self.run.options.modules))
            with self._inner(module, args, kwargs, is_outermost=True) if is_training else nullcontext():
                yield
        except RuntimeError as error:
            restore_message(error, last_failure())
            raise
        finally:
            self._in_call, self.wants_calls = False, self._is_ours()

    @contextmanager
    def _inner(
        self, module: nn.Module, args: Any, kwargs: Any, *, is_outermost: bool = False
    ) -> Iterator[None]:
        run, place = self.run, self.run.models.place(module)
        is_chosen = place is not None and place.is_selected
        with ExitStack() as stack:
            if not self._in_scope and (is_chosen or (is_outermost and not run.options.modules)):
                stack.callback(setattr, self, "_in_scope", False)
                self._in_scope = True
                stack.enter_context(run.scopes.around(module, args, kwargs, is_chosen=is_chosen))
            if self._survey is not None and place is not None:
                stack.enter_context(self._survey.running(module, place))
            yield

    @contextmanager
    def _around_backward(self, backward: fence.Backward) -> Iterator[None]:
        if self._in_backward:  # Reentrant checkpointing, perhaps on the engine's own thread.
            with events.around_gradients(self.run, backward, is_nested=True):
                yield
            return
        if not self._is_ours():
            yield
            return
        if backward.accumulates and (survey := self._survey) is not None:
            self._survey = None
            self.run.models.check_globs()
            self.run.observations.activations = survey.read(backward.roots)
        wanted = self.wants_calls
        with events.around_backward(self.run, backward, is_inside_call=self._in_call):
            try:
                # A scope that opened in backward would break other libraries' recomputation.
                self._in_backward, self.wants_calls = True, False
                yield
            finally:
                self._in_backward, self.wants_calls = False, wanted

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if torch.compiler.is_compiling() or not (self._is_ours() or self._in_backward):
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        # A subclass that calls super().step() fires the hooks twice.
        if self._stepping is optimizer and (self.run.guard.under_way is optimizer or closure is not None):
            return None
        self._stepping = optimizer
        if not callable(closure):
            events.before_update(self.run, optimizer)
            return None
        wrapped = self._closing(optimizer, closure)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": wrapped}
        return (args[0], wrapped, *args[2:]), kwargs

    def _closing(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Lightning and L-BFGS run forward and backward inside `step`: the update begins only afterwards."""

        def run_closure() -> Any:
            try:
                self.run.guard.in_closure = True
                loss = closure()
            except BaseException:
                self._stepping = None
                raise
            finally:
                self.run.guard.in_closure = False
            events.before_update(self.run, optimizer)
            return loss

        return run_closure

    @never_compiled
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and self._stepping is optimizer:
            self._stepping = None
            events.after_update(self.run)

    def _scaled(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(step)
        def scaled_step(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
            is_scaled = self._is_ours() and scaler.is_enabled()
            with events.around_scaled_step(self.run) if is_scaled else nullcontext():
                return step(scaler, *args, **kwargs)

        return scaled_step

    def _data_taken(self, tensor: Tensor, data: Tensor) -> None:
        if any_inputs() and not self._in_call and (storage := plain_storage(tensor)) is not None:
            protect(storage)
        for savepoint in self.run.savepoints():
            savepoint.journal.tensors.data_taken(tensor, data)
            savepoint.gradients.data_taken(tensor)

    def _data_replaced(self, tensor: Tensor, data: Tensor) -> None:
        for savepoint in self.run.savepoints():
            savepoint.journal.tensors.data_replaced(tensor, data)

    def _is_ours(self) -> bool:
        return threading.get_ident() == self._thread


def _leave_child_alone() -> None:
    """A DataLoader's forked worker inherits the patches, but trains nothing."""
    if (observer := Observer.active) is not None:
        observer.stand_down()
        if observer.run.monitor.meter.name == "cpu":
            observer.run.monitor.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_child_alone)

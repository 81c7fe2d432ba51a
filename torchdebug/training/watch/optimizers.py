"""Watches every optimizer: its `zero_grad`, and where each of its updates begins and ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchdebug._torch_private import patches
from torchdebug._torch_private.compiler import never_compiled
from torchdebug._torch_private.transforms import is_transformed
from torchdebug.training.events import Subscribers
from torchdebug.training.state import RunState
from torchdebug.training.state.steps import REST, UPDATE, Update


class OptimizerHooks:
    """`is_ours` says whether the calling thread is that of a run which is watching.

    `is_watching` also holds during that run's backward, whose hooks may update on one of torch's threads.
    """

    def __init__(
        self,
        state: RunState,
        subscribers: Subscribers,
        is_ours: Callable[[], bool],
        is_watching: Callable[[], bool],
    ) -> None:
        self._steps = state.steps
        self._models = state.models
        self._subscribers = subscribers
        self._is_ours = is_ours
        self._is_watching = is_watching

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            patches.OPTIMIZER_HOOKS.applied(self._hooking_steps),
            patches.ZERO_GRAD.replaced(self._watched_zero_grad),
        ):
            yield

    def deactivate(self) -> None:
        """Publish no more, even of an update that is under way. A forked child keeps the hooks."""
        self._subscribers = Subscribers()

    @contextmanager
    def _hooking_steps(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ):
            yield

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if is_transformed() or not self._is_watching():
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        update = self._steps.update
        # A subclass that calls super().step() fires the hooks twice.
        is_same = update is not None and update.optimizer is optimizer
        if is_same and (self._steps.writing is optimizer or closure is not None):
            return None
        update = Update(optimizer)
        self._steps.update = update
        if not callable(closure):
            self._start_update(update)
            return None
        closure = self._followed_by_update(closure, update)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure}
        return (args[0], closure, *args[2:]), kwargs

    def _followed_by_update(self, closure: Callable[[], Any], update: Update) -> Callable[[], Any]:
        """Lightning and L-BFGS run forward and backward inside `step`: the update begins only afterwards."""

        def run_closure() -> Any:
            try:
                update.in_closure = True
                loss = closure()
            except BaseException:
                self._steps.update = update if update.is_writing else None
                raise
            finally:
                update.in_closure = False
            self._start_update(update)
            return loss

        return run_closure

    def _start_update(self, update: Update) -> None:
        steps = self._steps
        optimizer = update.optimizer
        steps.activity += 1
        steps.enter(UPDATE)
        if update.is_writing:  # L-BFGS comes here after each evaluation.
            return
        self._models.note_update(optimizer)
        steps.open()
        steps.update = None  # A subscriber may yet prevent it.
        for each in self._subscribers:
            each.before_update(optimizer)
        for actor in self._subscribers.actors:
            actor.check_update(optimizer)
        for actor in self._subscribers.actors:
            actor.confirm_update(optimizer)
        steps.update = update
        update.is_writing = True
        for actor in self._subscribers.actors:
            actor.update_started(optimizer)

    @never_compiled
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        steps = self._steps
        if torch.compiler.is_compiling() or steps.update is None or steps.update.optimizer is not optimizer:
            return
        steps.update = None
        steps.update_ended()
        steps.enter(REST)
        for each in self._subscribers:
            each.after_update(optimizer)
        for actor in self._subscribers.actors:
            actor.check_weights(optimizer)

    def _watched_zero_grad(self, original: Callable[..., None]) -> Callable[..., None]:
        @never_compiled
        def zero_grad(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            if not is_transformed() and self._is_ours():
                for each in self._subscribers:
                    each.before_zero_grad(optimizer)
            original(optimizer, *args, **kwargs)

        return wraps(original)(zero_grad)

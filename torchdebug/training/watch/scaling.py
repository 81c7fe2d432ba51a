"""Watches a GradScaler: its scaled losses, its unscaling, and the updates that it makes or skips."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.amp import GradScaler

from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private import patches
from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.training import Backward
from torchdebug._torch_private.transforms import is_transformed
from torchdebug.training.events import Subscribers
from torchdebug.training.state.steps import Steps


class _ScaledLoss(NamedTuple):
    scaled: weakref.ref[Tensor]
    unscaled: Tensor


class ScalerHooks:
    """`is_ours` says whether the calling thread is that of a run which is watching."""

    def __init__(self, steps: Steps, subscribers: Subscribers, is_ours: Callable[[], bool]) -> None:
        self._steps = steps
        self._subscribers = subscribers
        self._is_ours = is_ours
        self._losses: list[_ScaledLoss] = []
        """Those that backward has not had yet."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            patches.SCALER_SCALE.wrapped(self._scale),
            patches.SCALER_UNSCALE.wrapped(self._unscale),
            patches.SCALER_STEP.wrapped(self._step),
        ):
            yield

    def undo_scaling(self, backward: Backward) -> None:
        """Give `backward.losses` the values from before a GradScaler multiplied them, if one did."""
        if not self._losses:
            return
        roots = set(map(id, backward.roots))
        # None is a root if the scaled loss was worked on further, as in `scaler.scale(loss) / 4`.
        used = [loss for loss in self._losses if id(loss.scaled()) in roots] or self._losses
        backward.losses = [loss.unscaled for loss in used]
        self._losses = [loss for loss in self._losses if not any(loss is each for each in used)]

    def _scale(self, scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if not is_transformed() and self._is_ours() and scaled is not outputs:
            self._losses = [loss for loss in self._losses if loss.scaled() is not None]
            for after, before in zip(tensors_in(scaled, 1), tensors_in(outputs, 1), strict=False):
                with unobserved():
                    self._losses.append(_ScaledLoss(weakref.ref(after), before.detach()))
        return scaled

    def _unscale(self, unscale: Callable[..., None], scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        if self._is_ours() and scaler.is_enabled():
            for each in self._subscribers:
                each.gradients_unscaled(scaler)
        unscale(scaler, *args, **kwargs)

    def _step(self, step: Callable[..., Any], scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_ours() and scaler.is_enabled()):
            return step(scaler, *args, **kwargs)
        for each in self._subscribers:
            each.before_scaled_step(scaler)
        activity = self._steps.activity
        result = step(scaler, *args, **kwargs)
        if self._steps.activity == activity:  # The optimizer was not called.
            optimizer = args[0] if args else kwargs["optimizer"]
            for actor in self._subscribers.actors:
                actor.update_skipped(optimizer)
        self._steps.update_ended()
        return result

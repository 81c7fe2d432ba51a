"""Rolls back gradients without copying them.

A gradient that was None at the start becomes None again. One that carries earlier batches cannot have the
failed attempt taken out, so it keeps it, and the retry discards as many of its own accumulations. That is
exact only while backward alone writes to the gradient. Any other write is detected, and then refused unless
it left zeros, as `zero_grad` does.

So the values that gradients had at the start do not come back. `Savepoint` refuses a step that reads them.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.graph import next_number, number_of, roots_of, saves_tensors, walk
from torchdebug._torch_private.sharing import (
    NoDispatch,
    arm_write_detector,
    base_of,
    can_detect_writes,
    disarm_write_detector,
    is_unwritten,
    version,
)
from torchdebug._torch_private.training import Backward


class InexactRetry(BaseException):
    """Found out only during the retry. A BaseException, to get past the user's own handlers."""


@dataclass
class _Carried:
    """A gradient that held earlier batches when backward first reached it."""

    gradient: "weakref.ref[Tensor]"
    version: int
    to_discard: int = 0
    """The number of accumulations that failed attempts have made, and that the retry must skip."""
    armed_at: int | None = None
    """The gradient's version when its write detector was armed, if it is."""
    is_spoiled: bool = False
    """Whether something other than backward has written to it."""
    awaits_retry: bool = False


class Gradients:
    """The gradients' part of a savepoint."""

    def __init__(self) -> None:
        self.leaves: dict[int, Tensor] = {}
        """The tensors that backward has reached, by id."""
        self.can_date_nodes = True
        """False if forward ran on other threads, each of which numbers its nodes by itself."""
        self._at_start: list[tuple[Tensor, weakref.ref[Tensor] | None, int]] = []
        self._data_was_taken: set[int] = set()
        self._carried: dict[int, _Carried] = {}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._first_node = next_number()
        self._freed_old_graph = False

    @contextmanager
    def around(self, backward: Backward, *, is_nested: bool) -> Iterator[None]:
        """Note what this backward will write to, and whether it frees a graph from before the step."""
        with ExitStack() as hooks:
            for node in walk(roots_of(backward.roots)):
                number = number_of(node)
                if number is None:
                    if backward.accumulates and hasattr(node, "variable"):
                        self._before_accumulation(node, hooks)
                elif number < self._first_node and not is_nested and not backward.keeps_graph:
                    self._freed_old_graph |= saves_tensors(node)
            try:
                yield
            finally:
                if not is_nested:
                    self.arm_write_detector()

    def watch(self, weight: Tensor) -> None:
        """Note the gradient as it is now, since code may assign to it without calling backward."""
        if (gradient := weight.grad) is None:
            self._at_start.append((weight, None, 0))
        else:
            self._at_start.append((weight, weakref.ref(gradient), version(gradient)))

    def data_taken(self, tensor: Tensor) -> None:
        self._data_was_taken.add(id(tensor))

    def unscaled(self) -> None:
        """Call this when a GradScaler unscales: on CUDA no version or write detector shows that."""
        for carried in self._carried.values():
            carried.is_spoiled = True

    def copy(self, weights: Iterable[Tensor]) -> None:
        """Copy gradients to the host that DDP will overwrite with the ranks' mean."""
        for weight in weights:
            if id(weight) not in self.leaves:
                self.leaves[id(weight)] = weight
                if weight.grad is not None:
                    with unobserved():
                        self._copies[id(weight)] = weight.grad, weight.grad.to("cpu", copy=True)

    def why_not_restorable(self) -> Iterator[str]:
        if any(self._was_assigned(*entry) for entry in self._at_start):
            yield "the step changed gradients without backward; --snapshot step keeps a copy"
        if self._freed_old_graph and self.can_date_nodes:
            yield "backward has freed a graph that was built before this step"
        if any(self._is_lost(key, carried) for key, carried in self._carried.items()):
            yield (
                "gradients that hold earlier batches were changed after backward, by clipping or unscaling; "
                "--snapshot step keeps a copy"
            )

    @property
    def carries_earlier_batches(self) -> bool:
        return bool(self._carried)

    def has_lost_old_values(self) -> bool:
        """Return whether a gradient that existed at the start has been dropped, replaced or written to."""
        for weight, before, old_version in self._at_start:
            if before is None:
                continue
            gradient = weight.grad
            if gradient is None or gradient is not before() or version(gradient) != old_version:
                return True
        return False

    def holds_failed_work(self) -> bool:
        return any(self._accumulations_since_start(key, carried) for key, carried in self._carried.items())

    def roll_back(self) -> None:
        for weight, before, _ in self._at_start:
            if before is None and id(weight) not in self.leaves:
                weight.grad = None
        for key, leaf in self.leaves.items():
            if key in self._copies:  # Into the same tensor, which may be a view of a bucket.
                with unobserved():
                    leaf.grad = self._copies[key][0].copy_(self._copies[key][1])
            elif key not in self._carried:
                leaf.grad = None
            else:
                carried = self._carried[key]
                carried.to_discard = self._accumulations_since_start(key, carried)
                carried.awaits_retry = True

    def arm_write_detector(self) -> None:
        """Watch for writes until the next backward. Unscaling and `.data` bump no version."""
        with NoDispatch(), torch.no_grad():
            for key, carried in self._carried.items():
                gradient = self.leaves[key].grad
                if carried.armed_at is not None or gradient is None:
                    continue
                is_own = gradient.layout is torch.strided and base_of(gradient) is gradient
                if is_own and type(gradient) is Tensor and can_detect_writes(gradient):
                    arm_write_detector(gradient)
                    carried.armed_at = version(gradient)
                else:
                    carried.is_spoiled = True

    def disarm_write_detector(self) -> None:
        for key, carried in self._carried.items():
            gradient = self.leaves[key].grad
            if carried.armed_at is not None and gradient is not None:
                carried.is_spoiled = self._is_lost(key, carried)
                carried.armed_at = None
                disarm_write_detector(gradient.untyped_storage())

    def _before_accumulation(self, node: Any, hooks: ExitStack) -> None:
        leaf = node.variable
        key = id(leaf)
        carried = self._carried.get(key)
        if carried is not None and carried.awaits_retry:
            carried.awaits_retry = False
            # The values tell of a zero_grad before backward, which on CUDA leaves no other trace.
            if leaf.grad is None or not _has_nonzero(leaf.grad):
                del self._carried[key], self.leaves[key]
                carried = None
            elif self._is_lost(key, carried):
                raise InexactRetry("the step changes accumulated gradients before backward")
        if key not in self.leaves:
            self.leaves[key] = leaf
            if leaf.grad is not None:
                self._carried[key] = _Carried(weakref.ref(leaf.grad), version(leaf.grad))
        elif carried is not None:
            carried.is_spoiled = self._is_lost(key, carried)
            carried.armed_at = None
            if carried.to_discard:
                hooks.enter_context(node.register_prehook(lambda _: _discard(carried)))

    def _was_assigned(self, weight: Tensor, before: "weakref.ref[Tensor] | None", old_version: int) -> bool:
        gradient = weight.grad
        if before is None or gradient is None or id(weight) in self.leaves:
            return False
        if (
            gradient is before()
            and version(gradient) == old_version
            and id(gradient) not in self._data_was_taken
        ):
            return False
        return _has_nonzero(gradient)

    def _is_lost(self, key: int, carried: _Carried) -> bool:
        gradient = self.leaves[key].grad
        if gradient is None or gradient is not carried.gradient():
            return True
        if carried.is_spoiled or carried.armed_at is None:
            return carried.is_spoiled
        # CUDA's foreach kernels write past the detector.
        return version(gradient) != carried.armed_at or not is_unwritten(gradient)

    def _accumulations_since_start(self, key: int, carried: _Carried) -> int:
        gradient = self.leaves[key].grad
        return 0 if gradient is None else version(gradient) - carried.version


def _has_nonzero(gradient: Tensor) -> bool:
    with unobserved():
        return bool(gradient.any())


def _discard(carried: _Carried) -> tuple[None] | None:
    if not carried.to_discard:
        return None
    carried.to_discard -= 1
    return (None,)

"""Rolling back gradients without copying them.

A gradient that was None when backward reached it becomes None again. One that carries earlier batches cannot
have the failed attempt taken out, so it keeps it, and the retry discards as many of its own accumulations.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.graph import roots_of, saves_tensors, walk
from torchdebug._torch_private.sequence import next_number, number_of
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
    gradient: "weakref.ref[Tensor]"
    version: int
    to_discard: int = 0
    is_sealed: bool = False
    is_spoiled: bool = False
    awaits_retry: bool = False


class Gradients:
    def __init__(self) -> None:
        self.leaves: dict[int, Tensor] = {}
        self._carried: dict[int, _Carried] = {}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._first_node = next_number()
        self._freed_old_graph = False

    @contextmanager
    def around(self, backward: Backward, *, is_nested: bool) -> Iterator[None]:
        with ExitStack() as hooks:
            for node in walk(roots_of(backward.roots)):
                if (number := number_of(node)) is None:
                    if backward.accumulates and hasattr(node, "variable"):
                        self._meet(node, hooks)
                # Another thread numbers its nodes by itself.
                elif number < self._first_node and not is_nested and not backward.keeps_graph:
                    self._freed_old_graph |= saves_tensors(node)
            try:
                yield
            finally:
                if not is_nested:
                    self.seal()

    def copy(self, weights: Iterable[Tensor]) -> None:
        """For gradients that DDP overwrites with the ranks' mean, which no count can undo."""
        for weight in weights:
            if id(weight) not in self.leaves:
                self.leaves[id(weight)] = weight
                if weight.grad is not None:
                    with unobserved():
                        self._copies[id(weight)] = weight.grad, weight.grad.to("cpu", copy=True)

    def obstacles(self) -> Iterator[str]:
        if self._freed_old_graph:
            yield "backward has freed a graph that was built before this step"
        if any(self._is_lost(key, carried) for key, carried in self._carried.items()):
            yield (
                "gradients that hold earlier batches were changed after backward, by clipping or unscaling; "
                "--snapshot step keeps a copy"
            )

    def holds_failed_work(self) -> bool:
        return any(self._absorbed(key, carried) for key, carried in self._carried.items())

    def roll_back(self) -> None:
        for key, leaf in self.leaves.items():
            if key in self._copies:  # Into the same tensor, which may be a view of a bucket.
                with unobserved():
                    leaf.grad = self._copies[key][0].copy_(self._copies[key][1])
            elif (carried := self._carried.get(key)) is None:
                leaf.grad = None
            else:
                carried.to_discard, carried.awaits_retry = self._absorbed(key, carried), True

    def unseal(self) -> None:
        for key, carried in self._carried.items():
            if carried.is_sealed and (gradient := self.leaves[key].grad) is not None:
                carried.is_spoiled |= not is_unwritten(gradient)
                carried.is_sealed = False
                disarm_write_detector(gradient.untyped_storage())

    def _meet(self, node: Any, hooks: ExitStack) -> None:
        leaf = node.variable
        carried = self._carried.get(key := id(leaf))
        if carried is not None and carried.awaits_retry:
            carried.awaits_retry = False
            if self._is_lost(key, carried):  # The unit wrote to it before backward: let that be zero_grad.
                if leaf.grad is not None and bool(leaf.grad.any()):
                    raise InexactRetry("the step changes accumulated gradients before backward")
                del self._carried[key], self.leaves[key]
                carried = None
        if key not in self.leaves:
            self.leaves[key] = leaf
            if leaf.grad is not None:
                self._carried[key] = _Carried(weakref.ref(leaf.grad), version(leaf.grad))
        elif carried is not None:
            carried.is_spoiled, carried.is_sealed = self._is_lost(key, carried), False
            if carried.to_discard:
                hooks.enter_context(node.register_prehook(lambda _: _discard(carried)))

    def seal(self) -> None:
        """Clipping, unscaling and `.data` need not bump a version, but any write breaks a seal."""
        with NoDispatch(), torch.no_grad():
            for key, carried in self._carried.items():
                if carried.is_sealed or (gradient := self.leaves[key].grad) is None:
                    continue
                is_own = gradient.layout is torch.strided and base_of(gradient) is gradient
                if is_own and type(gradient) is Tensor and can_detect_writes(gradient):
                    arm_write_detector(gradient)
                    carried.is_sealed = True
                else:
                    carried.is_spoiled = True

    def _is_lost(self, key: int, carried: _Carried) -> bool:
        gradient = self.leaves[key].grad
        if gradient is None or gradient is not carried.gradient():
            return True
        return carried.is_spoiled or (carried.is_sealed and not is_unwritten(gradient))

    def _absorbed(self, key: int, carried: _Carried) -> int:
        gradient = self.leaves[key].grad
        return 0 if gradient is None else version(gradient) - carried.version


def _discard(carried: _Carried) -> tuple[None] | None:
    if not carried.to_discard:
        return None
    carried.to_discard -= 1
    return (None,)

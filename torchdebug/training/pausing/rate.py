"""Changing the learning rate so that whatever schedules it does not change it back."""

import gc
import math
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchdebug.memory.census import among, family

# Where torch's schedulers keep rates: in each group, and in lists with an entry for each group.
_GROUP_KEYS = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_SCHEDULER_LISTS = ("base_lrs", "max_lrs", "min_lrs", "_last_lr")


def rate_of(optimizer: Optimizer) -> float | None:
    """Return the learning rate of the first group, or None if the optimizer picks its own."""
    rate = optimizer.param_groups[0].get("lr")
    return None if rate is None else float(rate)


class RateChanges:
    """Multiplies an optimizer's rates, and the rest of their schedule, by one factor.

    A scheduler of torch's has its own figures multiplied. Other code that sets the rate at every step shows
    itself by undoing the change at once, and from then on each rate that it sets is multiplied.
    """

    def __init__(self) -> None:
        self._unconfirmed: WeakKeyDictionary[Optimizer, tuple[float, float]] = WeakKeyDictionary()
        """The rates before and after a change, until the next update."""
        self._held: WeakKeyDictionary[Optimizer, tuple[float, float]] = WeakKeyDictionary()
        """The factor for the rates that other code sets, and the last rate that it gave."""

    def set(self, optimizer: Optimizer, rate: float) -> None:
        old = rate_of(optimizer)
        if old is None:
            raise ValueError(f"this {type(optimizer).__name__} has no learning rate to set")
        schedulers = _schedulers_of(optimizer)
        if not old:  # At the start of a warm-up there is nothing to multiply, so this becomes its peak.
            _replace(optimizer, schedulers, rate)
            return
        factor = rate / old
        _multiply(optimizer, schedulers, factor)
        _assign(optimizer.param_groups[0], "lr", rate)  # Exactly, without the factor's rounding.
        if optimizer in self._held:
            self._held[optimizer] = self._held[optimizer][0] * factor, rate
        elif not schedulers:
            first, _ = self._unconfirmed.get(optimizer, (old, old))
            self._unconfirmed[optimizer] = first, rate

    def before_update(self, optimizer: Optimizer) -> None:
        if not (self._unconfirmed or self._held):
            return
        now = rate_of(optimizer) or 0.0
        if optimizer in self._unconfirmed:
            old, new = self._unconfirmed.pop(optimizer)
            if abs(now - old) < abs(now - new):
                self._held[optimizer] = new / old, math.nan
        if optimizer in self._held:
            factor, last = self._held[optimizer]
            if now != last:
                for group in optimizer.param_groups:
                    _assign(group, "lr", float(group["lr"]) * factor)
            self._held[optimizer] = factor, rate_of(optimizer) or 0.0


def _schedulers_of(optimizer: Optimizer) -> list[LRScheduler]:
    """An optimizer does not know its schedulers, and a trainer may have given them a wrapper of it."""
    found = []
    for scheduler in among(gc.get_objects(), family(LRScheduler)):
        groups = getattr(vars(scheduler).get("optimizer"), "param_groups", ())
        if any(group is optimizer.param_groups[0] for group in groups):
            found.append(scheduler)
    return found


def _multiply(optimizer: Optimizer, schedulers: list[LRScheduler], factor: float) -> None:
    for scheduler in schedulers:
        figures = vars(scheduler)
        for name in figures.keys() & {*_SCHEDULER_LISTS}:
            figures[name] = [each * factor for each in figures[name]]
        if "eta_min" in figures:
            figures["eta_min"] *= factor
    for group in optimizer.param_groups:
        for key in group.keys() & {*_GROUP_KEYS}:
            _assign(group, key, float(group[key]) * factor)


def _replace(optimizer: Optimizer, schedulers: list[LRScheduler], rate: float) -> None:
    for scheduler in schedulers:
        figures = vars(scheduler)
        for name in figures.keys() & {"base_lrs", "_last_lr"}:
            figures[name] = [rate] * len(figures[name])
    for group in optimizer.param_groups:
        for key in group.keys() & {"lr", "initial_lr", "max_lr"}:
            _assign(group, key, rate)


def _assign(group: dict[str, Any], key: str, value: float) -> None:
    if isinstance(group[key], Tensor):  # A compiled or captured update reads it at its address.
        group[key].fill_(value)
    else:
        group[key] = value

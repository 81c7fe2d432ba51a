"""A learning rate that is zero, or that has all but vanished early in the run.

A warm-up starts at zero, for a whole epoch if it is stepped by epochs, and a decay ends there. So a rate that
has fallen must stay down for as long as it was up, and one that starts at zero must stay there to the end.
"""

import weakref
from dataclasses import dataclass
from numbers import Real

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchdebug._introspect.peek import attribute, is_a
from torchdebug.training.observers.findings.check import Check

# A rate has vanished below both this share of its peak and this value, as a search leaves a very high peak.
_VANISHED = 0.99e-4
_TOO_SMALL = 0.99e-7
_LEAST_UPDATES = 10
_LONGEST_WAIT = 2000


@dataclass
class _Rates:
    name: str = ""
    peak: float = 0.0
    updates: int = 0
    low: int = 0
    """How many updates in a row have had a rate that has vanished."""


class ZeroLearningRate(Check):
    kind = "zero_learning_rate"

    def start(self) -> None:
        self._rates: weakref.WeakKeyDictionary[Optimizer, _Rates] = weakref.WeakKeyDictionary()
        self._never_up: dict[int, _Rates] = {}
        """The rates that began at zero. They are kept for the run's end, when the optimizer may be gone."""

    def before_update(self, optimizer: Optimizer) -> None:
        groups = [group.get("lr") for group in optimizer.param_groups]
        numbers = [float(each) for each in groups if isinstance(each, Real)]
        if len(numbers) < len(groups):
            return
        rate = max(numbers)
        rates = self._rates.setdefault(optimizer, _Rates())
        rates.peak = max(rates.peak, rate)
        rates.updates += 1
        rates.low = rates.low + 1 if rate <= min(_VANISHED * rates.peak, _TOO_SMALL) else 0
        if not rates.peak:
            rates.name = rates.name or self.names.optimizer(optimizer)
            self._never_up[id(rates)] = rates
            if rates.updates == _LONGEST_WAIT:
                self._report_zero(rates)
        elif rates.low == max(_LEAST_UPDATES, rates.updates - rates.low):
            self._report_fall(optimizer, rates, rate)

    def run_ended(self, error: BaseException | None) -> None:
        if error is None and not self.steps.is_stopped:
            for rates in self._never_up.values():
                if not rates.peak and rates.updates >= _LEAST_UPDATES:
                    self._report_zero(rates)

    def _report_zero(self, rates: _Rates) -> None:
        self.report(
            f"The learning rate of `{rates.name}` has been zero in all {rates.updates:,} updates, so "
            "nothing is learned. Set `lr` above zero or, if a warm-up should raise it, call "
            "`scheduler.step()`."
        )

    def _report_fall(self, optimizer: Optimizer, rates: _Rates, rate: float) -> None:
        advice = "Make the schedule as long as the run, and step a scheduler of epochs once an epoch."
        for name, value in self.names.variables():
            if is_a(value, LRScheduler) and attribute(value, "optimizer") is optimizer:
                is_per_batch = attribute(value, "last_epoch") >= rates.updates - 1
                if is_a(value, ReduceLROnPlateau) and not is_per_batch:
                    return  # Training has converged.
                if is_per_batch:
                    advice = (
                        f"The scheduler `{name}` ({type(value).__name__}) steps at every batch: if it "
                        f"counts epochs, call `{name}.step()` once an epoch; if not, make it as long as the "
                        "run."
                    )
        self.report(
            f"The learning rate of `{self.names.optimizer(optimizer)}` has fallen from {rates.peak:.3g} to "
            f"{rate:.3g}, and has been too small to learn for {rates.low:,} updates. {advice}"
        )

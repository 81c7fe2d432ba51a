"""Whether memory at the end of a step keeps rising, judged from a bounded history."""

from typing import NamedTuple

_MOST_SAMPLES = 256
_LEAST_SAMPLES = 3
_LEAST_CHANGE = 1024  # In bytes. Memory that changes by less is on a plateau.
_EIGHTHS = ((2, 3), (3, 4), (4, 6), (6, 7), (7, 8))  # The parts of the run whose lows are compared.


class StepEnd(NamedTuple):
    step: int
    allocated: int
    next_node: int
    """The number of the first autograd node made after this step."""


class Rise(NamedTuple):
    rate: float
    """Bytes per step."""
    size: int
    """The bytes gained over the steps that the rate was taken from."""


class Trend:
    """Follows the floor of the samples, which a leak raises and a large batch does not."""

    def __init__(self) -> None:
        self.samples: list[StepEnd] = []
        """The lowest of each stretch of steps. The stretches double as the run goes on."""
        self.count = 0
        self._stretch = 1
        self._plateau_start = StepEnd(0, -_LEAST_CHANGE, 0)
        self._plateau_steps = 0
        self._longest_earlier_plateau = 0

    def add(self, sample: StepEnd) -> None:
        if abs(sample.allocated - self._plateau_start.allocated) >= _LEAST_CHANGE:
            self._plateau_start = sample
            self._longest_earlier_plateau = max(self._longest_earlier_plateau, self._plateau_steps)
        self._plateau_steps = sample.step - self._plateau_start.step
        if self.count % self._stretch:
            self.samples[-1] = _lowest([self.samples[-1], sample])
        else:
            if len(self.samples) == _MOST_SAMPLES:
                self.samples = [_lowest(self.samples[at : at + 2]) for at in range(0, _MOST_SAMPLES, 2)]
                self._stretch *= 2
            self.samples.append(sample)
        self.count += 1

    def rise(self) -> Rise | None:
        """Return the growth, or None if memory levelled off (a warm-up) or fell back (between epochs)."""
        count = len(self.samples)
        # A plateau may be sampled only once, so it counts as soon as it outlasts every earlier one.
        if count < _LEAST_SAMPLES or self._plateau_steps > self._longest_earlier_plateau:
            return None
        if count < 8:
            middle, late, last = self.samples[-3:]
            first = early = middle
        else:
            first, early, middle, late, last = (
                _lowest(self.samples[count * start // 8 : count * end // 8]) for start, end in _EIGHTHS
            )
        fell_back = early.allocated > middle.allocated or first.allocated >= late.allocated
        if fell_back or not middle.allocated < late.allocated < last.allocated:
            return None
        size = last.allocated - middle.allocated
        return Rise(size / max(1, last.step - middle.step), size)


def _lowest(samples: list[StepEnd]) -> StepEnd:
    return min(samples, key=lambda sample: sample.allocated)

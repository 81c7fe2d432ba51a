"""Whether memory at the end of a step keeps rising, judged from a bounded history."""

from typing import NamedTuple

_MOST_SAMPLES = 256
_LEAST_SAMPLES = 3
_LEVEL = 1024
_EIGHTHS = ((2, 3), (3, 4), (4, 6), (6, 7), (7, 8))


class Sample(NamedTuple):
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
        self.samples: list[Sample] = []
        """The lowest of each stretch of steps. The stretches double as the run goes on."""
        self.count = 0
        self._stretch = 1
        self._level = Sample(0, -_LEVEL, 0)
        self._steps_level = 0
        self._most_steps_level = 0

    def add(self, sample: Sample) -> None:
        if abs(sample.allocated - self._level.allocated) >= _LEVEL:
            self._level, self._most_steps_level = sample, max(self._most_steps_level, self._steps_level)
        self._steps_level = sample.step - self._level.step
        if self.count % self._stretch:
            self.samples[-1] = _lowest([self.samples[-1], sample])
        else:
            if len(self.samples) == _MOST_SAMPLES:
                self.samples = [_lowest(self.samples[at : at + 2]) for at in range(0, _MOST_SAMPLES, 2)]
                self._stretch *= 2
            self.samples.append(sample)
        self.count += 1

    def rise(self) -> Rise | None:
        """None if memory levelled off, as after a warm-up, or fell back, as between epochs."""
        count = len(self.samples)
        # Level memory may be measured only once, so it counts as soon as it outlasts any earlier pause.
        if count < _LEAST_SAMPLES or self._steps_level > self._most_steps_level:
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


def _lowest(samples: list[Sample]) -> Sample:
    return min(samples, key=lambda sample: sample.allocated)

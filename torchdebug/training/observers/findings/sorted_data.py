"""Training data that is sorted by class, and not shuffled.

A rare class also gives runs of batches with one label, and a time series stays in one state for a while. But
there a class comes back, where sorted data has each once. So this is certain only when the second pass has
begun as the first did, or when the run ends.
"""

from dataclasses import dataclass
from itertools import pairwise

from torchdebug._torch_private.loss_calls import LossCall
from torchdebug.training.observers.findings.check import Check
from torchdebug.watched.readable import is_plain

_LEAST_BATCHES = 4
_LEAST_SAMPLES = 64
_LEAST_OF_A_CLASS = 16
_LONGEST_RUN = 5000


@dataclass
class _Run:
    """Consecutive batches with the same least and greatest label."""

    labels: tuple[float, float]
    samples: int
    batches: int = 1

    @property
    def is_one_class(self) -> bool:
        return self.labels[0] == self.labels[1]


class SortedData(Check):
    kind = "sorted_data"

    def start(self) -> None:
        self._arrived: list[_Run] = []
        """The batches whose labels the device has handed over, and that have not been looked at."""
        self._requested: int | None = None
        """The number of the last backward whose labels were asked for."""
        self._runs: list[_Run] = []
        self._seen: set[tuple[float, float]] = set()
        self._is_second_pass = False

    def loss_called(self, call: LossCall) -> None:
        labels = call.target
        number = self.steps.backwards
        if call.family == "regression" or number == self._requested or not is_plain(labels):
            return
        self._requested = number
        arrived = self._arrived
        samples = labels.numel()

        def arrive(values: list[float]) -> None:
            arrived.append(_Run((values[0], values[1]), samples))

        if samples:
            self.readback.request(list(labels.aminmax()), arrive, number)
        self._take_arrived()

    def rewound(self) -> None:
        self.start()

    def run_ended(self, error: BaseException | None) -> None:
        self._take_arrived()
        is_whole = error is None and not self.steps.is_stopped
        if is_whole and not (self.is_done or self._is_second_pass) and _is_sorted(self._runs):
            self._report()

    def _take_arrived(self) -> None:
        while self._arrived and not self.is_done:
            self._add(self._arrived.pop(0))

    def _add(self, batch: _Run) -> None:
        runs = self._runs
        if runs and _overlap(runs[-1], batch):
            self.is_done = True
        elif runs and runs[-1].labels == batch.labels:
            runs[-1].batches += 1
            runs[-1].samples += batch.samples
            self.is_done = runs[-1].batches > _LONGEST_RUN
        elif self._is_second_pass:
            self.is_done = True
            if runs[-1].batches == runs[0].batches and batch.labels == runs[1].labels:
                self._report()
        elif batch.labels in self._seen:
            self.is_done = batch.labels != runs[0].labels or not _is_sorted(runs)
            self._is_second_pass = True
            runs.append(batch)
        else:
            self._seen.add(batch.labels)
            runs.append(batch)

    def _report(self) -> None:
        first = self._runs[0]
        example = "each batch holds only a few classes"
        if first.is_one_class:
            example = f"the first {first.samples:,} samples all have the same label, {first.labels[0]:g}"
        self.report(
            f"The training data is sorted by class: {example}. The model learns one class after another, and "
            "forgets the earlier ones. Shuffle the data, as with `DataLoader(..., shuffle=True)`."
        )


def _overlap(one: _Run, other: _Run) -> bool:
    """Return whether their ranges of labels have more than an end in common."""
    return min(one.labels[1], other.labels[1]) > max(one.labels[0], other.labels[0])


def _is_sorted(runs: list[_Run]) -> bool:
    """Judge a pass in which no class has come back. Classes may be larger than a batch, or smaller."""
    batches = sum(run.batches for run in runs)
    if batches < _LEAST_BATCHES or sum(run.samples for run in runs) < _LEAST_SAMPLES:
        return False
    classes = [run for run in runs if run.is_one_class and run.samples >= _LEAST_OF_A_CLASS]
    if len(classes) > 1:
        return True
    is_rising = all(one.labels[1] <= other.labels[0] for one, other in pairwise(runs))
    # Labels that number the samples rise too, but as fast as the samples come.
    is_narrow = all(run.labels[1] - run.labels[0] <= run.samples / 4 for run in runs)
    return len(runs) >= _LEAST_BATCHES and is_rising and is_narrow

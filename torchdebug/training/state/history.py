"""The records of a run's steps, kept within a bounded size."""

from bisect import bisect_left
from dataclasses import replace

from torchdebug.reports.run import StepRecord

MOST_RECORDS = 10_000


class History:
    """One record for each step. When there are too many, neighbours are merged in pairs."""

    def __init__(self) -> None:
        self.records: list[StepRecord] = []
        self._steps_per_record = 1

    def add(self, record: StepRecord) -> None:
        if self.records and self.records[-1].steps < self._steps_per_record:
            record = _merged(self.records.pop(), record)
        elif len(self.records) == MOST_RECORDS:
            pairs = zip(self.records[::2], self.records[1::2], strict=True)
            self.records = [_merged(early, late) for early, late in pairs]
            self._steps_per_record *= 2
        self.records.append(record)

    def annotate(self, step: int, loss: float | None, lr: float | None, grad_norm: float | None) -> None:
        """Add to the record of a step that has ended. An accelerator delivers these figures late."""
        index = bisect_left(self.records, step, key=lambda record: record.step)
        if index < len(self.records) and self.records[index].step == step:
            self.records[index] = replace(self.records[index], loss=loss, lr=lr, grad_norm=grad_norm)

    def forget_after(self, step: int) -> None:
        while self.records and self.records[-1].step > step:
            self.records.pop()


def _merged(early: StepRecord, late: StepRecord) -> StepRecord:
    return replace(
        late,
        steps=early.steps + late.steps,
        seconds=early.seconds + late.seconds,
        allocated=_larger(early.allocated, late.allocated),
        reserved=max(early.reserved, late.reserved),
        peak=_larger(early.peak, late.peak),
    )


def _larger(*sizes: int | None) -> int | None:
    return max((size for size in sizes if size is not None), default=None)

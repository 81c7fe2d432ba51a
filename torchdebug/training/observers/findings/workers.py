"""A DataLoader whose workers all give the same batches.

Workers take turns, so the first two batches are equal, and so are the first two of the next round. The rounds
must differ from each other, or else the data is constant, as in a benchmark.
"""

from weakref import WeakKeyDictionary

from torch import Tensor
from torch.utils.data import IterableDataset

from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.training import batches_yielded, dataset_of, workers_of
from torchdebug.training.observers.findings.check import Check
from torchdebug.watched.readable import is_plain

_DEEPEST = 4
_MOST_PASSES = 8
_MOST_VALUES = 4096


class RepeatedBatches(Check):
    kind = "repeated_batches"

    def start(self) -> None:
        self._digests: WeakKeyDictionary[object, list[int]] = WeakKeyDictionary()
        self._passes = 0

    def batch_drawn(self, iterator: object, batch: object) -> None:
        workers = workers_of(iterator)
        number = batches_yielded(iterator)
        if workers < 2 or number not in (1, 2, workers + 1, workers + 2):
            return
        if number == 1:
            self._digests[iterator] = []
            self._passes += 1
            self.is_done = self._passes > _MOST_PASSES
        digests = self._digests.get(iterator)
        if digests is None:
            return
        digests.append(hash(tuple(_sample(each) for each in tensors_in(batch, _DEEPEST) if is_plain(each))))
        if len(digests) == 2 and digests[0] != digests[1]:
            del self._digests[iterator]
        elif len(digests) == 4 and digests[1] != digests[2] and digests[2] == digests[3]:
            self._report(dataset_of(iterator), workers)

    def _report(self, dataset: object, workers: int) -> None:
        advice = "Seed its random generator in each worker, from `torch.utils.data.get_worker_info().seed`."
        if isinstance(dataset, IterableDataset):
            advice = (
                "In its `__iter__`, use `torch.utils.data.get_worker_info()` to give each worker its own "
                "share or its own seed."
            )
        self.report(
            f"The DataLoader's {workers} workers give the same batches, as each has an identical copy of "
            f"`{type(dataset).__name__}`, so only one batch in {workers} is new. {advice}"
        )


def _sample(tensor: Tensor) -> str:
    """Return values from all over the tensor. As text, since NaN does not equal itself."""
    values = tensor.flatten()
    stride = (len(values) // _MOST_VALUES) | 1  # An odd one seldom stays in one column.
    return repr(values[::stride].tolist())

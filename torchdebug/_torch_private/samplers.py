"""Seeing which samples a DataLoader has put in each batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torchdebug._torch_private import goes_without, patches, private
from torchdebug._torch_private.compiler import never_compiled

_SAMPLES = "Naming a batch's samples"
private("torch.utils.data.dataloader:_BaseDataLoaderIter._next_index", _SAMPLES)


class Draw(NamedTuple):
    """The samples of one batch."""

    dataset: Any
    indices: tuple[int, ...]
    collate: Callable[[list[Any]], Any]


@contextmanager
def watching_draws(on_batch: Callable[[object, Draw | None], None]) -> Iterator[None]:
    """Call `on_batch` with each batch of a DataLoader, and with its samples if they are known for certain."""
    if goes_without(_SAMPLES, "A NaN is traced to its row of the batch only."):
        yield
        return
    # Workers are sent indices ahead of time, in numbered tasks. With no workers there is one task at a time.
    tasks: WeakKeyDictionary[Any, dict[int, object]] = WeakKeyDictionary()

    @never_compiled
    def next_index(original: Callable[[Any], Any], iterator: Any) -> Any:
        indices = original(iterator)
        copied = tuple(indices) if isinstance(indices, list | tuple) else None
        tasks.setdefault(iterator, {})[vars(iterator).get("_send_idx", 0)] = copied
        return indices

    @never_compiled
    def next_batch(original: Callable[[Any], Any], iterator: Any) -> Any:
        batch = original(iterator)
        number = vars(iterator).get("_rcvd_idx", 1) - 1
        on_batch(batch, _draw_of(iterator, tasks.get(iterator, {}).pop(number, None)))
        return batch

    with patches.NEXT_INDEX.wrapped(next_index), patches.NEXT_BATCH.wrapped(next_batch):
        yield


def _draw_of(iterator: Any, indices: Any) -> Draw | None:
    fields = vars(iterator)
    is_torchs = type(iterator).__module__ == "torch.utils.data.dataloader"
    has_workers = fields.get("_num_workers") != 0
    is_in_order = not has_workers or ({"_send_idx", "_rcvd_idx"} <= fields.keys() and fields.get("_in_order"))
    if not (indices and is_torchs and is_in_order and fields.get("_auto_collation")):
        return None
    try:
        return Draw(fields["_dataset"], tuple(each.__index__() for each in indices), fields["_collate_fn"])
    except (AttributeError, KeyError, TypeError):  # An iterable data set has None for each index.
        return None

"""Seeing each batch that a DataLoader gives, whoever has wrapped the loader."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from torchdebug._torch_private import goes_without, patches, private
from torchdebug._torch_private.compiler import never_compiled

_LOADERS = "Watching data loaders"
private("torch.utils.data.dataloader:_BaseDataLoaderIter", _LOADERS)


def watching_batches(around: Callable[[Any], AbstractContextManager[None]]) -> AbstractContextManager[None]:
    """Enter `around(iterator)` each time that a batch is asked for."""

    @never_compiled
    def draw(original: Callable[[Any], Any], iterator: Any) -> Any:
        with around(iterator):
            return original(iterator)

    if goes_without(_LOADERS, "Epochs inside a function or a trainer are not seen."):
        return nullcontext()
    return patches.NEXT_BATCH.wrapped(draw)


def dataset_of(iterator: object) -> object:
    return getattr(iterator, "_dataset", None)


def length_of(iterator: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):  # An iterable data set.
        return len(iterator)
    return None


def batch_size_of(iterator: object) -> int | None:
    size = getattr(getattr(iterator, "_index_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None

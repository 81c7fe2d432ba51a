"""What a DataLoader's frames know about the batch that failed."""

from collections.abc import Sequence
from types import FrameType

from torch.utils.data import BatchSampler, SequentialSampler

from torchdebug._torch_private.module_names import COLLATION


def fetched_indices(frame: FrameType) -> Sequence[object] | None:
    """The dataset indices of the batch, if `frame` was fetching them in this process."""
    if frame.f_code.co_qualname != "_MapDatasetFetcher.fetch":
        return None
    indices = frame.f_locals.get("possibly_batched_index")
    return indices if type(indices) is list else None


def awaited_indices(frame: FrameType) -> Sequence[object] | None:
    """The same, if `frame` was waiting for a worker. The loader forgets them, so only if it goes in order."""
    if frame.f_code.co_qualname != "_MultiProcessingDataLoaderIter._next_data":
        return None
    loader = vars(frame.f_locals["self"])
    batches = loader.get("_index_sampler")
    if type(batches) is not BatchSampler or type(batches.sampler) is not SequentialSampler:
        return None
    if not loader.get("_in_order", True) or "_rcvd_idx" not in loader:
        return None
    first = (loader["_rcvd_idx"] - 1) * batches.batch_size
    return range(first, first + batches.batch_size)


def collated_samples(frame: FrameType) -> object:
    """What `frame` was putting into a batch, if that was its work."""
    is_collating = frame.f_code.co_name == "collate" and frame.f_globals.get("__name__") == COLLATION
    return frame.f_locals.get("batch") if is_collating else None

"""Reads the local variables of torch's frames in a traceback: backward's, checkpoint's and a DataLoader's."""

from collections.abc import Sequence
from types import FrameType
from typing import Any

from torch.utils.data import BatchSampler, SequentialSampler

from torchdebug._torch_private.module_names import COLLATION


def fetched_indices(frame: FrameType) -> Sequence[object] | None:
    """The dataset indices of the batch, if `frame` was fetching them in this process."""
    if frame.f_code.co_qualname != "_MapDatasetFetcher.fetch":
        return None
    indices = frame.f_locals.get("possibly_batched_index")
    return indices if type(indices) is list else None


def awaited_indices(frame: FrameType) -> Sequence[object] | None:
    """The dataset indices of the batch that `frame` awaited from a worker. Known only without shuffling."""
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


def backward_in(frame: FrameType) -> tuple[Sequence[Any], bool] | None:
    """If `frame` started the engine: the roots, and whether the graph was to be kept."""
    module = frame.f_globals.get("__name__")
    if frame.f_code.co_name != "_engine_run_backward" or module != "torch.autograd.graph":
        return None
    options = frame.f_locals.get("args", ())
    return frame.f_locals.get("t_outputs", ()), len(options) < 2 or bool(options[1])


def checkpointed_function(frame: FrameType) -> object:
    """If `frame` is where torch.utils.checkpoint computes something again: what it calls to do so."""
    if frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        return None
    recompute = getattr(frame.f_locals.get("frame"), "recompute_fn", None)
    if recompute is None:
        return None
    cells = dict(zip(recompute.__code__.co_freevars, recompute.__closure__ or (), strict=True))
    return cells["fn"].cell_contents if "fn" in cells else None

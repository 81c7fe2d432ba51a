"""Finding where a NaN began from what the graph saved, when nothing was traced."""

import re
from collections.abc import Iterable

import torch

from torchdebug._torch_private.graph import saved_values, walk
from torchdebug._util.describe import describe_tensor
from torchdebug.errors.nodes import age_of, nearest_module, node_name, node_of
from torchdebug.errors.trace_result import Location, NonFinite
from torchdebug.errors.variables import Variables

ABOUT_NANS = re.compile(r"\b(is)?(nans?|inf)\b|finite|diverge", re.IGNORECASE)
ABOUT_FORM = re.compile(r"\.(shape|size|ndim|dim|dtype|device|numel|requires_grad)\b")

_MOST_NODES = 3000
_MOST_BYTES_READ = 2**28


def first_saved_nan(tensors: Iterable[torch.Tensor], variables: Variables) -> NonFinite[Location] | None:
    """Return the earliest node behind `tensors` that saved a NaN. Give up if there is too much to read."""
    bytes_read = 0
    for node in sorted(walk(map(node_of, tensors)), key=age_of)[:_MOST_NODES]:
        for tensor in (tensor for saved in saved_values(node) for tensor in saved.held):
            bytes_read += describe_tensor(tensor).nbytes
            if bytes_read > _MOST_BYTES_READ:
                return None
            values = describe_tensor(tensor, values=True).values
            if values and values.nans:
                location = Location.near(nearest_module(node, variables), node_name(node))
                return NonFinite(location, is_nan=True, nans=values.nans)
    return None

"""Finding where a NaN began from what the graph saved, when nothing was traced."""

import re
from collections.abc import Iterable

import torch

from torchdebug._torch_private.graph import saved_values, walk
from torchdebug._util.describe import describe_tensor
from torchdebug.errors.findings import Location, NonFinite
from torchdebug.errors.nodes import age_of, nearest_module, node_name, node_of
from torchdebug.errors.variables import Variables

ABOUT_NANS = re.compile(r"\b(is)?(nans?|inf)\b|finite|diverge", re.IGNORECASE)
ABOUT_FORM = re.compile(r"\.(shape|size|ndim|dim|dtype|device|numel|requires_grad)\b")

_MOST_NODES = 3000
_MOST_BYTES_READ = 2**28


def first_saved_nan(tensors: Iterable[torch.Tensor], variables: Variables) -> NonFinite[Location] | None:
    """The earliest node behind `tensors` that saved a NaN. None too if there is too much to read."""
    budget = _MOST_BYTES_READ
    for node in sorted(walk(map(node_of, tensors)), key=age_of)[:_MOST_NODES]:
        for tensor in (tensor for saved in saved_values(node) for tensor in saved.held):
            if (budget := budget - describe_tensor(tensor).nbytes) < 0:
                return None
            if (values := describe_tensor(tensor, values=True).values) and values.nans:
                nearby = nearest_module(node, variables)
                name = node_name(node)
                return NonFinite(
                    nearby.location(name) if nearby else Location(name, ()), is_nan=True, nans=values.nans
                )
    return None

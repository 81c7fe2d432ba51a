"""Sampling a tensor for its plot, without copying all of it."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from torchdebug._torch_private.dispatch import unobserved
from torchdebug._util.describe import describe_tensor, sample_of, stored_values
from torchdebug.reports.parts import Report, Text
from torchdebug.reports.tensor_plot import TensorPlot
from torchdebug.reports.variables import PlainReport

_MOST_SAMPLED = 2**18
_LONGEST_SIDE = 256
_LARGEST_DRAWN = 1e300


def plot_tensor(tensor: torch.Tensor, name: str = "") -> Report:
    """Its histogram and a heat map of its last two dimensions, or a sentence if it has no values to read."""
    info = describe_tensor(tensor, values=True)
    title = f"{name}: {info}" if name else str(info)
    if info.values is None:
        return PlainReport([Text(f"{title} has no values that can be read.")])
    with unobserved():
        if tensor.layout is not torch.strided:
            tensor = stored_values(tensor).flatten()
        sample = _to_numpy(sample_of(tensor, _MOST_SAMPLED))
        kept = [dimension for dimension, size in enumerate(tensor.shape) if size > 1][-2:]
        grid = None
        shape = (0, 0)
        grid_title = "Heat map"
        if len(kept) == 2:
            index = [":" if dimension in kept else "0" for dimension in range(tensor.dim())]
            plane = tensor[tuple(slice(None) if each == ":" else 0 for each in index)]
            shape = (plane.size(0), plane.size(1))
            grid = _to_numpy(plane[tuple(slice(None, None, math.ceil(n / _LONGEST_SIDE)) for n in shape)])
            grid_title += f" of [{', '.join(index)}]" * (tensor.dim() > 2)
    return TensorPlot(f"{title}, {info.values}", sample[np.isfinite(sample)], grid, shape, grid_title)


def _to_numpy(tensor: torch.Tensor) -> NDArray[np.float64]:
    tensor = tensor.detach().cpu()
    values = (tensor.abs() if tensor.is_complex() else tensor).double().numpy(force=True)
    # Always a copy, so the plot pins no tensor. The ends of float64's range would overflow an axis.
    return np.where(np.isfinite(values), values.clip(-_LARGEST_DRAWN, _LARGEST_DRAWN), values)

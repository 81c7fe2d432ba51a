"""How far apart two tensors are, whatever their layouts, and how much of that rounding explains."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, permutations
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 2**20
"""Large tensors are read this many values at a time, so that the temporary copies stay small."""

_MOST_DIMENSIONS = 5


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Return the floating-point type that rounds the most. Code for float64 often has steps in float32."""
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    return max([torch.float32, *floats], key=lambda dtype: torch.finfo(dtype).eps)


def layer_tolerance(dtype: torch.dtype) -> float:
    """The relative error that rounding can give one layer."""
    return max(8 * torch.finfo(dtype).eps, 1e-5)


def gap_tolerance(dtype: torch.dtype) -> float:
    """The same for the code between two layers, where a softmax or a rotation magnifies it."""
    return max(16 * torch.finfo(dtype).eps, 1e-4)


def uses_tf32(device: torch.device, *, is_cudnn: bool) -> bool:
    """Whether float32 products on `device` may keep no more digits than float16 has."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    with suppress(RuntimeError):  # Torch refuses to say if it was set through the newer `fp32_precision`.
        return bool(torch.backends.cuda.matmul.allow_tf32 or (is_cudnn and torch.backends.cudnn.allow_tf32))
    return True


def relative_error(expected: Tensor, actual: Tensor) -> float:
    """Return the norm of the difference over that of `expected`. It is infinite if only one is not finite."""
    if expected.dtype == actual.dtype and expected.device == actual.device and torch.equal(expected, actual):
        return 0.0
    difference = 0.0
    size = 0.0
    for left, right in zip(_blocks(expected), _blocks(actual), strict=True):
        left = left.to(right.device)
        norms = (float(torch.dist(left, right)), float(left.norm()))
        if not math.isfinite(sum(norms)):
            norms = _finite_norms(left, right)
        difference = math.hypot(difference, norms[0])
        size = math.hypot(size, norms[1])
    if math.isinf(difference) or not difference:
        return difference
    return difference / size if size else 1.0


def is_reordered(expected: Tensor, actual: Tensor, tolerance: float) -> bool:
    """Whether the two hold the same values in some order."""
    if expected.numel() != actual.numel() or expected.is_complex() or actual.is_complex():
        return False
    if relative_error(expected.float().norm(), actual.float().norm()) > max(tolerance, 1e-3):
        return False  # This spares most sorts.
    # Any two samples of one distribution are close once they are sorted, so a wide tolerance would pass them.
    tolerance = min(tolerance, 0.3 / math.sqrt(expected.numel()))
    return relative_error(expected.flatten().sort().values, actual.flatten().sort().values) <= tolerance


class Layout(NamedTuple):
    """How the candidate lays a tensor out: the reference's dimensions in this order, and then reshaped."""

    order: tuple[int, ...]
    reference_shape: torch.Size
    candidate_shape: torch.Size

    @property
    def swaps_equal_sizes(self) -> bool:
        """Whether dimensions change places while the shape stays, as in a square image."""
        return self.reference_shape == self.candidate_shape and list(self.order) != sorted(self.order)

    def to_candidate(self, tensor: Tensor) -> Tensor:
        return tensor.squeeze().permute(self.order).reshape(self.candidate_shape)

    def to_reference(self, tensor: Tensor) -> Tensor:
        sizes = _squeezed(self.reference_shape)
        inverse = [self.order.index(dimension) for dimension in range(len(sizes))]
        permuted = tensor.reshape([sizes[dimension] for dimension in self.order])
        return permuted.permute(inverse).reshape(self.reference_shape)


class Match(NamedTuple):
    error: float
    layout: Layout


class Matcher:
    """Compares the candidate's activations with the reference's. It leaves out the positions of padding."""

    def __init__(self, mask: Tensor | None) -> None:
        self._mask = mask
        self._last_orders: dict[int, tuple[int, ...]] = {}

    def match(
        self, expected: Tensor, actual: Tensor, tolerance: float, *, strict: bool = False
    ) -> Match | None:
        """Return the layout in which they agree, or else the likeliest. None if their shapes allow none.

        With `strict`, tensors of one shape are compared only as they are.
        """
        layouts = list(_layouts(expected.shape, actual.shape))
        if strict:
            layouts = [layout for layout in layouts if not layout.swaps_equal_sizes]
        layouts.sort(key=lambda layout: layout.order != self._last_orders.get(len(layout.order)))
        best = None
        for layout in layouts:
            error = relative_error(self._unpadded(expected), self._unpadded(layout.to_reference(actual)))
            if error <= tolerance:
                self._last_orders[len(layout.order)] = layout.order
                return Match(error, layout)
            if best is None or error < best.error / 2:
                best = Match(error, layout)
        return best

    def _unpadded(self, tensor: Tensor) -> Tensor:
        if self._mask is None:
            return tensor
        if tensor.shape[:2] == self._mask.shape:
            return tensor[self._mask]
        if tensor.shape[:-1] == (self._mask.numel(),):
            return tensor[self._mask.flatten()]
        return tensor


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    for block in tensor.detach().reshape(-1).split(BLOCK):
        yield torch.view_as_real(block.cfloat()) if block.is_complex() else block.float()


def _finite_norms(left: Tensor, right: Tensor) -> tuple[float, float]:
    """Like the two norms, where both tensors may have the same infinities and NaNs."""
    left = left.cpu().double()
    right = right.cpu().double()
    is_finite = left.isfinite() & right.isfinite()
    if not torch.allclose(left[~is_finite], right[~is_finite], equal_nan=True):
        return math.inf, 0.0
    return float(torch.dist(left[is_finite], right[is_finite])), float(left[is_finite].norm())


def _squeezed(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]


def _layouts(reference: torch.Size, candidate: torch.Size) -> Iterator[Layout]:
    """Yield each order of the reference's dimensions that gives the candidate's, once some merge or split."""
    if reference.numel() != candidate.numel():
        return
    sizes = _squeezed(reference)
    dimensions = tuple(range(len(sizes)))
    wanted = set(accumulate(_squeezed(candidate), mul))
    for order in permutations(dimensions) if len(sizes) <= _MOST_DIMENSIONS else [dimensions]:
        boundaries = set(accumulate((sizes[dimension] for dimension in order), mul))
        if boundaries <= wanted or wanted <= boundaries:
            yield Layout(order, reference, candidate)

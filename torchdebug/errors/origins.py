"""Following NaNs and infinities from tensor to tensor, so that each is known by where it began."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from torchdebug._describe import is_tensor
from torchdebug._torch_private.dispatch import has_own_dispatch, unobserved
from torchdebug.errors.findings import NonFinite
from torchdebug.errors.sites import Site


@dataclass(frozen=True)
class Origin:
    """`NonFinite`, before its paths have been worked out."""

    site: Site
    is_nan: bool
    in_gradient: bool = False
    was_given: bool = False
    infinity: Site | None = None

    def described(self, models: list[nn.Module]) -> NonFinite:
        infinity = self.infinity.location(models) if self.infinity else None
        return NonFinite(self.site.location(models), self.is_nan, self.in_gradient, self.was_given, infinity)


class Origins:
    def __init__(self) -> None:
        self.newest: Origin | None = None
        """That of the last value that was not finite. One that was masked out is soon replaced or cleared."""
        self._of_storage: WeakKeyDictionary[torch.UntypedStorage, Origin | None] = WeakKeyDictionary()

    def see_result(
        self,
        output: torch.Tensor,
        site: Site,
        inputs: Sequence[torch.Tensor],
        overwritten: Mapping[int, float],
    ) -> None:
        """`overwritten` has, by `id`, the `extreme` that an input had before the operation wrote to it."""
        if math.isfinite(result := extreme(output)):
            return
        nans: list[Origin | None] = []
        infinities: list[Origin | None] = []
        for tensor in inputs:
            value = overwritten[id(tensor)] if id(tensor) in overwritten else extreme(tensor)
            if not math.isfinite(value):
                (nans if math.isnan(value) else infinities).append(self._of_storage.get(storage_of(tensor)))
        # A gradient is made in backward, so its storage has no origin of its own.
        gradient = self.newest if self.newest and self.newest.in_gradient else None
        infinity = next(filter(None, infinities), gradient if infinities else None)
        origin: Origin | None
        if nans:
            origin = next((each for each in nans if each and (each.is_nan or each.in_gradient)), gradient)
            origin = origin or Origin(site, is_nan=True, was_given=True)
        elif infinity and (infinity.in_gradient or not math.isnan(result)):
            origin = infinity
        elif math.isnan(result):
            origin = Origin(site, is_nan=True, infinity=infinity.site if infinity else None)
        else:  # An infinity that was handed in is a mask, until it turns into a NaN.
            origin = None if infinities else Origin(site, is_nan=False)
        self._of_storage[storage_of(output)] = origin
        self.newest = origin or self.newest

    def see_gradients(self, site: Site, made: Sequence[Any], given: Sequence[Any]) -> None:
        bad = [value for value in map(extreme, plain_tensors(made)) if not math.isfinite(value)]
        if bad and are_finite(given):
            self.newest = Origin(site, is_nan=any(map(math.isnan, bad)), in_gradient=True)


def plain_tensors(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    """Those in `values` and its lists that have an ordinary storage."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from plain_tensors(value)
        elif is_tensor(value) and not has_own_dispatch(value):
            with unobserved():
                is_plain = value.layout is torch.strided and not (value.is_nested or value.is_meta)
            if is_plain:
                yield value


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    with unobserved():
        return tensor.untyped_storage()


def are_finite(values: Sequence[Any]) -> bool:
    return all(math.isfinite(extreme(tensor)) for tensor in plain_tensors(values))


def extreme(tensor: torch.Tensor) -> float:
    """NaN if the tensor has one; else infinite if it has an infinity; else finite."""
    try:
        with unobserved():
            if not tensor.is_floating_point() or not tensor.numel():
                return 0.0
            return float(torch.maximum(tensor.amax(), -tensor.amin()))
    except RuntimeError:  # A full device, or a type without these operations.
        return 0.0

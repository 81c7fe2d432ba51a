"""Following NaNs and infinities from tensor to tensor, so that each is known by where it began."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch

from torchdebug._introspect.layer_names import ModelNames
from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.dispatch import has_own_dispatch, unobserved
from torchdebug.errors.trace_result import Location, NonFinite, OpCallSite

Origin: TypeAlias = NonFinite[OpCallSite]


class Origins:
    """Records, for each storage with a NaN or an infinity, the operation where that value first appeared.

    The tracer reports each operation's results. A result inherits the origin of a non-finite input, so that
    an error about the loss can name an operation far upstream.
    """

    def __init__(self) -> None:
        self._of_storage: WeakKeyDictionary[torch.UntypedStorage, Origin] = WeakKeyDictionary()
        self._newest: Origin | None = None
        self._of_gradients: Origin | None = None
        """The origin of all non-finite gradients. The operations of backward are not traced one by one."""

    def next_step(self) -> None:
        self._newest = None
        self._of_gradients = None

    def blamed(self, suspects: Iterable[torch.Tensor]) -> Origin | None:
        """Return the origin to blame for an error about `suspects`. NaNs elsewhere may be harmless."""
        values = [(extreme(tensor), tensor) for tensor in suspects]
        nans_first = sorted(values, key=lambda pair: not math.isnan(pair[0]))
        origins = (self._origin_of(tensor, value) for value, tensor in nans_first if not math.isfinite(value))
        return next(filter(None, origins), self._of_gradients or self._newest)

    def see_results(
        self,
        site: OpCallSite,
        outputs: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        overwritten: Mapping[int, float],
        *,
        is_mask: bool,
    ) -> None:
        """Give an origin to each non-finite output of an operation, and clear that of each finite one.

        `overwritten` has, by `id`, the `extreme` that an input had before the operation wrote to it.
        """
        results = [(output, extreme(output)) for output in outputs]
        given = []
        if not all(math.isfinite(result) for _, result in results):
            for tensor in inputs:
                value = overwritten[id(tensor)] if id(tensor) in overwritten else extreme(tensor)
                if not math.isfinite(value):
                    unknown = NonFinite(site, math.isnan(value), was_given=True)
                    given.append((math.isnan(value), self._origin_of(tensor, value) or unknown))
        nan = next((origin for is_nan, origin in given if is_nan), None)
        infinities = [origin for is_nan, origin in given if not is_nan]
        infinity = min(infinities, key=_may_be_meant, default=None)
        for output, result in results:
            storage = storage_of(output)
            if math.isfinite(result):
                if storage in self._of_storage and output.nbytes == storage.nbytes():
                    del self._of_storage[storage]
                continue
            if nan:
                origin = nan
            elif infinity and (infinity.in_gradient or not math.isnan(result)):
                origin = infinity
            elif math.isnan(result):
                origin = NonFinite(site, is_nan=True, infinity=infinity)
            else:
                origin = NonFinite(site, is_nan=False, is_mask=is_mask)
            self._of_storage[storage] = origin
            if not _may_be_meant(origin):
                self._newest = origin

    def see_losses(self, losses: Sequence[Any]) -> bool:
        """Return whether all are finite. If not, their origin is also that of the gradients."""
        self._newest = None  # What forward met on the way is in the losses, or did no harm.
        if are_finite(losses):
            return True
        if self._of_gradients is None or self._of_gradients.in_gradient:
            self._of_gradients = self.blamed(plain_tensors(losses))
        return False

    def see_gradients(self, site: OpCallSite, made: Sequence[Any], given: Sequence[Any]) -> None:
        """Note the first node of backward that turns finite gradients into non-finite ones."""
        if self._of_gradients is None:
            bad = [value for value in map(extreme, plain_tensors(made)) if not math.isfinite(value)]
            if bad and are_finite(given):
                self._of_gradients = NonFinite(site, is_nan=any(map(math.isnan, bad)), in_gradient=True)

    def _origin_of(self, tensor: torch.Tensor, value: float) -> Origin | None:
        origin = self._of_storage.get(storage_of(tensor))
        is_outdated = origin and math.isnan(value) and _may_be_meant(origin)
        return origin if origin and not is_outdated else self._of_gradients


def described(origin: Origin, names: ModelNames) -> NonFinite[Location]:
    """Return `origin` as plain data, with its modules' names in place of references to them."""
    infinity = described(origin.infinity, names) if origin.infinity else None
    plain: NonFinite[Any] = origin
    return replace(plain, location=origin.location.location(names), infinity=infinity)


def _may_be_meant(origin: Origin) -> bool:
    """Return whether it is an infinity that was asked for or handed in, and so may be a harmless mask."""
    return not origin.is_nan and (origin.is_mask or origin.was_given)


def plain_tensors(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    """Yield the tensors in `values`, and in its lists, that have an ordinary storage."""
    for value in tensors_in(values, depth=3):
        if not has_own_dispatch(value):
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
    """Return the largest magnitude in the tensor, which is NaN or infinite if any value is."""
    try:
        with unobserved():
            if not tensor.is_floating_point() or not tensor.numel():
                return 0.0
            return float(torch.maximum(tensor.amax(), -tensor.amin()))
    except RuntimeError:  # A full device, or a type without these operations.
        return 0.0

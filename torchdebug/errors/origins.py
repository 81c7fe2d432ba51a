"""Following NaNs and infinities from tensor to tensor, so that each is known by where it began."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch

from torchdebug._introspect.layer_names import ModelNames
from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.dispatch import has_own_dispatch, unobserved
from torchdebug._util.describe import describe_tensor
from torchdebug._util.tensor_info import TensorInfo
from torchdebug.errors.trace_result import Location, NonFinite, OpCallSite, Overflow, Spread

Origin: TypeAlias = NonFinite[OpCallSite]

_LEAF = -1
_MOST_OPERANDS = 3
# These are infinite at some finite argument, so an infinity from them need not be an overflow.
_HAS_POLE = re.compile(r"div|reciprocal|rsqrt|log(2|10|1p|it)?$|xlog|atanh|erfinv|gamma|loss|entropy")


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
        self._of_nodes: dict[int, Origin] = {}
        """By a node's sequence number, the origin of a non-finite gradient that is on its way there."""
        self._names: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()

    def name(self, tensor: torch.Tensor, name: str) -> None:
        """Give words for a tensor from outside, in case that it is not finite."""
        for each in plain_tensors([tensor]):
            self._names.setdefault(storage_of(each), name)

    def next_step(self) -> None:
        self._newest = None
        self._of_gradients = None
        self._of_nodes = {}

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
        numbers: Sequence[float],
    ) -> None:
        """Give an origin to each non-finite output of an operation, and clear that of each finite one.

        `overwritten` has, by `id`, the `extreme` that an input had before the operation wrote to it.
        `numbers` are the arguments that are plain numbers.
        """
        results = [(output, extreme(output)) for output in outputs]
        given = []
        if not all(math.isfinite(result) for _, result in results):
            for tensor in inputs:
                value = overwritten[id(tensor)] if id(tensor) in overwritten else extreme(tensor)
                if not math.isfinite(value):
                    known = self._origin_of(tensor, value)
                    given.append((math.isnan(value), known or self._from_outside(site, tensor, value)))
        nan = next((origin for is_nan, origin in given if is_nan), None)
        infinities = [origin for is_nan, origin in given if not is_nan]
        infinity = min(infinities, key=lambda origin: origin.may_be_meant, default=None)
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
                operands = _operands(inputs, overwritten)
                origin = NonFinite(site, True, infinity=infinity, operands=operands, spread=spread_of(output))
            elif any(map(math.isinf, numbers)):
                origin = NonFinite(site, is_nan=False, is_mask=True)
            else:
                origin = NonFinite(
                    site,
                    is_nan=False,
                    operands=_operands(inputs, overwritten),
                    overflow=_overflow(site.operation, output, inputs, overwritten, numbers),
                    spread=spread_of(output),
                )
            self._of_storage[storage] = origin
            if not origin.may_be_meant:
                self._newest = origin

    def see_losses(self, losses: Sequence[Any]) -> bool:
        """Return whether all are finite. If not, their origin is also that of the gradients."""
        self._newest = None  # What forward met on the way is in the losses, or did no harm.
        if are_finite(losses):
            return True
        if self._of_gradients is None or self._of_gradients.in_gradient:
            self._of_gradients = self.blamed(plain_tensors(losses))
        return False

    def see_gradients(
        self, site: OpCallSite, node: int, following: Sequence[int], made: Sequence[Any], given: Sequence[Any]
    ) -> None:
        """Follow non-finite gradients through a node of backward. Nodes are known by their sequence numbers.

        The first to reach a leaf is blamed, since one that is masked out on the way does no harm.
        """
        is_settled = self._of_gradients is not None and not self._of_gradients.in_gradient
        if is_settled or _LEAF in self._of_nodes:
            return
        for receiver, gradient in zip(following, made, strict=False):
            value = next(map(extreme, plain_tensors([gradient])), 0.0)
            if math.isfinite(value):
                continue
            origin = self._of_nodes.get(node)
            if origin is None:
                if not are_finite(given):
                    return
                overflow = _overflow_in_backward(value, gradient, given)
                spread = spread_of(gradient)
                origin = NonFinite(
                    site, math.isnan(value), in_gradient=True, overflow=overflow, spread=spread
                )
            self._of_nodes.setdefault(receiver, origin)
            self._of_gradients = self._of_nodes.get(_LEAF) or self._of_gradients or origin

    def _from_outside(self, site: OpCallSite, tensor: torch.Tensor, value: float) -> Origin:
        source = self._names.get(storage_of(tensor), "")
        return NonFinite(site, math.isnan(value), was_given=True, source=source, spread=spread_of(tensor))

    def _origin_of(self, tensor: torch.Tensor, value: float) -> Origin | None:
        origin = self._of_storage.get(storage_of(tensor))
        is_outdated = origin and math.isnan(value) and origin.may_be_meant
        return origin if origin and not is_outdated else self._of_gradients


def described(origin: Origin, names: ModelNames) -> NonFinite[Location]:
    """Return `origin` as plain data, with its modules' names in place of references to them."""
    infinity = described(origin.infinity, names) if origin.infinity else None
    plain: NonFinite[Any] = origin
    return replace(plain, location=origin.location.location(names), infinity=infinity)


def _operands(inputs: Sequence[torch.Tensor], overwritten: Mapping[int, float]) -> tuple[TensorInfo, ...]:
    with unobserved():
        shown = inputs[:_MOST_OPERANDS]
        return tuple(describe_tensor(each, values=id(each) not in overwritten) for each in shown)


def _overflow(
    operation: str,
    output: torch.Tensor,
    inputs: Sequence[torch.Tensor],
    overwritten: Mapping[int, float],
    numbers: Sequence[float],
) -> Overflow | None:
    """Describe an infinite output of finite inputs, unless it may be a division by zero."""
    is_negative_power = operation == "pow" and any(number < 0 for number in numbers)
    if is_negative_power or _HAS_POLE.search(operation) or not inputs:
        return None
    largest = max(overwritten[id(each)] if id(each) in overwritten else extreme(each) for each in inputs)
    return Overflow(describe_tensor(output).dtype, torch.finfo(output.dtype).max, largest)


def _overflow_in_backward(value: float, gradient: torch.Tensor, given: Sequence[Any]) -> Overflow | None:
    """What a node saved is not seen, so call it an overflow only if the gradient was large already."""
    limit = torch.finfo(gradient.dtype).max
    largest = max(map(extreme, plain_tensors(given)), default=0.0)
    if math.isinf(value) and math.sqrt(limit) < largest < math.inf:
        return Overflow(describe_tensor(gradient).dtype, limit, largest)
    return None


def spread_of(tensor: torch.Tensor) -> Spread | None:
    """Find where the tensor is not finite, without making a mask of its size."""
    indices = []
    try:
        with unobserved():
            for dimension in range(min(tensor.dim(), 2)):
                others = [each for each in range(tensor.dim()) if each != dimension]
                extremes = torch.maximum(tensor.amax(others), -tensor.amin(others)) if others else tensor
                indices.append(tuple((~extremes.isfinite()).nonzero().flatten().tolist()))
            return Spread(tuple(tensor.shape), tuple(indices))
    except RuntimeError:  # The device is full.
        return None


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

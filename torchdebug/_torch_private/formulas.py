"""Keeping torch to its plain formulas while our dispatch modes are active.

Under any dispatch mode, torch takes every tensor for a subclass. A few operators and derivatives then switch
to a formula that rounds differently, and autograd stops adding gradients up in place. The operators here were
found by running torch's own samples of every operator with and without a mode, and by reading `matmul`.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from torchdebug._torch_private import patches, private, unavailable
from torchdebug._torch_private.compiler import never_compiled
from torchdebug._torch_private.dispatch import (
    WATCHING,
    OperationMode,
    has_other_modes,
    has_our_modes,
    parse_key,
    put_on_top,
    take_out_ours,
    without_our_modes,
)
from torchdebug._torch_private.graph import roots_of, walk
from torchdebug._torch_private.operators import Operator
from torchdebug._torch_private.sharing import references_to_storage
from torchdebug._torch_private.transforms import privately

_keys_below = private("torch._C:_dispatch_keyset_full_after", WATCHING)
private("torch._C:_storage_Use_Count", WATCHING)
_run_backward = private("torch.autograd.graph:_engine_run_backward", WATCHING)
_use_count = private("torch:Tensor._use_count", WATCHING)
private("torch:UntypedStorage._cdata", WATCHING)
private("torch.library:Library._destroy", WATCHING)

# The dispatcher visits this key first, and only under a mode or for a subclass. So plain calls cost no more.
_UNDER_A_MODE = "PythonTLSSnapshot"
_SENSITIVE_NODES = frozenset(
    {"ProdBackward0", "ProdBackward1", "CumprodBackward0", "MaskedFillBackward1"}
    | {"MinBackward1", "MaxBackward1", "MedianBackward0", "NanmedianBackward0"}
)
_ADD = torch.ops.aten.add.Tensor

_Holders = tuple[int, int, int, int]
"""The references to a tensor and to its storage, each from C++ and from Python."""


def _always(*args: object) -> bool:
    return True


def _broadcasts_one_matrix(left: Tensor, right: Tensor) -> bool:
    """Return whether a batch of one matrix with no gradient is broadcast, which a mode makes a squeeze."""
    if left.is_nested or right.is_nested or left.dim() != 3 or right.dim() != 3:
        return False
    sizes = left.size(0), right.size(0)
    if any(type(size) is not int for size in sizes) or sizes[0] == sizes[1]:  # A symbolic one gets a guard.
        return False
    return any(each.size(0) == 1 and not each.requires_grad for each in (left, right))


_SENSITIVE_OPERATORS: dict[str, Callable[..., bool]] = {
    "linalg_svdvals": _always,
    "linalg_eigvals": _always,
    "linalg_eigvalsh": _always,
    "matmul": _broadcasts_one_matrix,
}


def with_plain_operators() -> AbstractContextManager[None]:
    """Inside the block, a call that a mode would change runs without ours."""
    if unavailable(WATCHING):
        return nullcontext()
    return patches.PLAIN_OPERATORS.applied(_registered_kernels)


@contextmanager
def _registered_kernels() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    below = _keys_below(parse_key(_UNDER_A_MODE))
    try:
        for name, is_sensitive in _SENSITIVE_OPERATORS.items():
            kernel = partial(_kernel, getattr(torch.ops.aten, name).default, is_sensitive, below)
            library.impl(name, kernel, _UNDER_A_MODE, with_keyset=True)
        yield
    finally:
        library._destroy()


@never_compiled
def _kernel(
    operator: Any, is_sensitive: Callable[..., bool], below: Any, keys: Any, *args: Any, **kwargs: Any
) -> Any:
    if is_sensitive(*args) and has_our_modes():
        with without_our_modes():
            return operator(*args, **kwargs)
    return operator.redispatch(keys & below, *args, **kwargs)


@contextmanager
def with_plain_derivatives(outputs: Iterable[Any]) -> Iterator[None]:
    """Make a backward from `outputs` compute and sum its gradients as it would with none of our modes."""
    if not has_our_modes() or has_other_modes():
        yield
        return
    senders: dict[tuple[Node, int], list[Node]] = defaultdict(list)
    with ExitStack() as hooks:
        for node in walk(roots_of(outputs)):
            if type(node).__name__ in _SENSITIVE_NODES:
                hooks.enter_context(node.register_prehook(lambda _: take_out_ours()))
            for following, position in node.next_functions:
                if following is not None:
                    senders[following, position].append(node)
        summing = _SummingInPlace(_holders_of_unshared_gradient())
        summands = {node for nodes in senders.values() if len(nodes) > 1 for node in nodes}
        for node in summands:
            hooks.enter_context(node.register_hook(summing.after_node))
        senders.clear()
        yield


class _SummingInPlace(OperationMode):
    """Active from a node's last hook until the engine has added the node's results to earlier gradients.

    Like plain torch, it writes the sum over the earlier gradient if nothing else refers to that.
    """

    def __init__(self, unshared: _Holders | None) -> None:
        super().__init__()
        self._unshared = unshared
        self.latest: _Holders | None = None

    @never_compiled
    def after_node(self, results: object, given: object) -> None:
        if not torch.is_grad_enabled():
            put_on_top(self)

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.overload is _ADD and _is_dense(args[0]) and _is_dense(args[1]):
            self.latest = _holders_of_first(args)
            if self.latest == self._unshared and _fills_its_storage(args[0]):
                return args[0].add_(args[1])
        return operator.function(*args, **kwargs)


@cache
def _holders_of_unshared_gradient() -> _Holders | None:
    """Ask this torch, on a tiny graph, how many references the engine and a mode themselves account for."""
    probe = _SummingInPlace(None)
    with without_our_modes(), privately(), torch.inference_mode(False), torch.enable_grad():
        leaf = torch.ones(2, dtype=torch.float32, device="cpu", requires_grad=True)
        uses = leaf.neg(), leaf.neg()
        for use in uses:
            assert use.grad_fn is not None
            use.grad_fn.register_hook(probe.after_node)
        gradients = torch.ones_like(leaf), torch.ones_like(leaf)
        _run_backward(uses, gradients, False, False, (leaf,), False, False)
    return probe.latest


def _holders_of_first(args: tuple[Tensor, ...]) -> _Holders:
    """Count the references to `args[0]`.

    The tensor is neither an argument nor a variable here. Those hold one reference or two, depending on
    whether dynamo or a debugger is following Python's frames at the moment.
    """
    return _use_count(args[0]), sys.getrefcount(args[0]), *references_to_storage(args[0])


def _is_dense(value: object) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_nested


def _fills_its_storage(tensor: Tensor) -> bool:
    """Return False for a slice, and for an expanded gradient, which has several elements in one place."""
    return tensor.untyped_storage().nbytes() == tensor.nbytes and 0 not in tensor.stride()

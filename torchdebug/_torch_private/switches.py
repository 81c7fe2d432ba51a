"""The global switches that choose an operator's kernel only as it runs, which a replay must repeat."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.backends import cudnn, mkldnn

from torchdebug._torch_private.operators import Operator


class Switch(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


Settings: TypeAlias = Sequence[tuple[Switch, Any]]

THREADS = Switch(torch.get_num_threads, torch.set_num_threads)


def _attribute(owner: object, name: str) -> Switch:
    return Switch(partial(getattr, owner, name), partial(setattr, owner, name))


def _precision(backend: str, kind: str, older: Switch) -> Switch:
    """Return the float32 precision switch. From torch 2.9, `older` raises once the user has set a newer."""
    functions: Any = torch._C
    if not hasattr(functions, "_get_fp32_precision_getter"):
        return older
    return Switch(
        partial(functions._get_fp32_precision_getter, backend, kind),
        partial(functions._set_fp32_precision_setter, backend, kind),
    )


_OF_PRODUCTS = Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
_CPU_PRODUCT = _precision("mkldnn", "matmul", _OF_PRODUCTS)
_GPU_PRODUCT = _precision("cuda", "matmul", _OF_PRODUCTS)
_CONVOLUTION = (
    _attribute(cudnn, "enabled"),
    _attribute(cudnn, "benchmark"),
    _attribute(cudnn, "deterministic"),
    _attribute(mkldnn, "enabled"),
    _precision("cuda", "conv", _attribute(cudnn, "allow_tf32")),
)


def switches_for(operator: Operator, first: Tensor) -> Settings:
    """For an operator that `has_switches`, return each with its present value."""
    if operator.name == "convolution":
        return [(switch, switch.get()) for switch in _CONVOLUTION]
    if first.dtype is not torch.float32:
        return ()
    switch = _CPU_PRODUCT if first.is_cpu else _GPU_PRODUCT
    return ((switch, switch.get()),)

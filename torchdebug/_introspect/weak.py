"""A weak table of modules that runs none of their code."""

import weakref
from typing import Any, cast

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef


class _ModuleReference(WeakIdRef):
    # Torch's own looks for an attribute of tensors, which would run a module's `__getattr__`.
    __call__ = weakref.ref.__call__


def module_table() -> dict[nn.Module, Any]:
    """Return an empty table that goes by identity, as the hash of a torchmetrics module changes."""
    return cast(dict[nn.Module, Any], WeakIdKeyDictionary(ref_type=_ModuleReference))

"""Sorts objects by what a rollback can do with them: ignore them, restore their attributes, or neither."""

import io
import struct
import sys
import types
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from torchdebug._torch_private.module_names import COMPILER, OPERATORS
from torchdebug._util.interpreter import is_library_file

IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, slice, types.EllipsisType}
    | {types.UnionType, types.GenericAlias, types.WrapperDescriptorType}
    | {types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo}
    | {np.ufunc, type(np.mean), *np.sctypeDict.values()} - {np.void, types.FunctionType}
)

# The objects of these modules are not looked into. What a step sends to the first group is sent again.
_OUTPUT = "logging tqdm rich IPython ipykernel ipywidgets matplotlib wandb torch.utils.tensorboard"
_VALUES = f"datetime decimal inspect numpy.dtypes pathlib re tokenizers typing {OPERATORS} torch.cuda.streams"
# These hold caches and connections. `Ranks` rewinds DDP's own state.
_PLUMBING = f"torchdebug torch.distributed {COMPILER}"
if torch.distributed.is_available():
    _PLUMBING += f" {torch.distributed.Reducer.__module__}"  # Where its classes in C++ are.
_IGNORED_MODULES = tuple(f"{name}." for name in f"{_OUTPUT} {_VALUES} {_PLUMBING}".split())

_POINTER_SIZE = struct.calcsize("P")


class _Empty:
    """Its instances have the size of any whose class is written wholly in Python."""


def is_ignored(value: object) -> bool:
    """Return whether the object is a constant, or only a place to send output to."""
    kind = type(value)
    if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
        return value.closed or not value.readable()
    return issubclass(kind, Enum) or f"{kind.__module__}.".startswith(_IGNORED_MODULES)


def is_tokenizer(kind: type) -> bool:
    """Return whether it is one of Hugging Face's tokenizers."""
    return any(base.__name__ == "PreTrainedTokenizerBase" for base in kind.__mro__)


def is_plain(kind: type) -> bool:
    """Return whether instances keep all their state in attributes, and none in C."""
    if kind is object or issubclass(kind, types.SimpleNamespace):
        return True
    if not kind.__dictoffset__ and not hasattr(kind, "__slots__"):
        return False
    return kind.__basicsize__ <= _Empty.__basicsize__ + _POINTER_SIZE * len(slots_of(kind))


def slots_of(kind: type) -> dict[str, Any]:
    """Return the descriptors that `__slots__` has made in the class and its bases, by name."""
    members = (pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    return {name: member for name, member in members if type(member) is types.MemberDescriptorType}


@lru_cache(maxsize=2048)
def is_users_module(module_name: object) -> bool:
    """Return whether the module is the notebook or the user's own file, and not an installed library."""
    if not isinstance(module_name, str):
        return False
    package = module_name.partition(".")[0]
    if package in ("torch", "torchdebug") or package in sys.stdlib_module_names:
        return False
    filename = getattr(sys.modules.get(module_name) or sys.modules.get(package), "__file__", None)
    return module_name == "__main__" or not isinstance(filename, str) or not is_library_file(filename)

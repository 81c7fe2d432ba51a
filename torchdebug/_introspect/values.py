"""Lists and summarises the contents of arbitrary values without running any of their code."""

import dataclasses
from collections import UserDict, UserList, deque
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from torchdebug._introspect.peek import UNKNOWN, attribute, is_a
from torchdebug._util.describe import describe_tensor, is_tensor
from torchdebug._util.text import counted

_LONGEST_TEXT = 60
_COLLECTIONS: tuple[Any, ...] = (dict, list, tuple, set, frozenset, deque)
_SCALARS = (bool, float, complex, type(None), range, torch.dtype, torch.device, torch.Size, np.bool_)
# By identity, since a metaclass decides how its classes compare and hash.
_PLAIN = {id(kind) for kind in (*_SCALARS, np.float32, np.float64, np.int32, np.int64)}
SCALAR_TYPE_IDS = _PLAIN | {id(int), id(str), id(bytes)}


def type_name(value: object) -> str:
    """Return the name of the value's class, without running a metaclass's code."""
    return str(vars(type)["__name__"].__get__(type(value)))


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a named tuple or of a dataclass instance; None for anything else."""
    if is_a(value, tuple) and type(names := attribute(value, "_fields")) is tuple:
        return dict(zip(names, tuple.__iter__(value), strict=False))
    if is_a(value, type) or attribute(value, "__dataclass_fields__") is UNKNOWN:
        return None
    stored = {field.name: attribute(value, field.name) for field in dataclasses.fields(type(value))}
    return {name: item for name, item in stored.items() if item is not UNKNOWN}


def brief(value: Any) -> str:
    """A few words on any value. Only the `repr` of a few known types is trusted."""
    kind = type(value)
    if is_tensor(value):
        return str(describe_tensor(value))
    if kind is int:
        return repr(value) if value.bit_length() <= 128 else f"int of {value.bit_length():,} bits"
    if kind is str or kind is bytes:
        return f"{value[:_LONGEST_TEXT]!r}..." if len(value) > _LONGEST_TEXT else repr(value)
    if id(kind) in _PLAIN or (is_a(value, PurePath) and type.__repr__(kind).startswith("<class 'pathlib.")):
        return repr(value)
    if kind is np.ndarray:
        return f"ndarray {value.dtype.name}{list(value.shape)}"
    if (kind is tuple or kind is list) and 0 < len(value) <= 8 and all(type(item) is int for item in value):
        return ("[{}]" if kind is list else "({})").format(", ".join(map(brief, value)))
    if is_a(value, type):
        return f"class {vars(type)['__name__'].__get__(value)}"
    if (length := length_of(value)) is not None:
        return f"{type_name(value)} of {counted(length, 'item')}"
    return type_name(value)


def length_of(value: object) -> int | None:
    """The length of a built-in collection, or of a subclass of one."""
    value = _unwrapped(value)
    return next((base.__len__(value) for base in _COLLECTIONS if is_a(value, base)), None)


def first_items(value: object, most: int) -> list[tuple[Any, Any]]:
    """The first keys or positions of a container, with what is stored there."""
    return [(key, item) for key, item, _ in islice(items_of(value), most)]


def items_of(value: Any) -> Iterator[tuple[Any, Any, bool]]:
    """Yield each key and item of a container or dataclass, and whether the key is the name of a field."""
    kind = type(value)
    value = _unwrapped(value)
    if is_a(value, dict):
        return ((key, item, False) for key, item in dict.items(value))
    if kind is not list and kind is not tuple and (fields := fields_of(value)) is not None:
        return ((name, item, True) for name, item in fields.items())
    for base in _COLLECTIONS:
        if is_a(value, base):
            return ((index, item, False) for index, item in enumerate(base.__iter__(value)))
    return iter(())


def _unwrapped(value: object) -> object:
    # Not issubclass, which for these abstract classes would hash the type.
    wraps = type.__subclasscheck__(UserDict, type(value)) or type.__subclasscheck__(UserList, type(value))
    return attribute(value, "data") if wraps else value

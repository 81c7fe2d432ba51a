"""Evaluating as much of an expression as can be known without running anyone's code."""

import ast
import inspect
import operator
from collections import ChainMap, UserDict
from collections.abc import Iterator, Mapping
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple

import torch
from torch import nn

from torchdebug._introspect.frames import Frame
from torchdebug._torch_private.dispatch import has_own_dispatch, unobserved
from torchdebug._torch_private.module_calls import children_of, is_module, registered_in
from torchdebug._util.describe import is_tensor

UNKNOWN: Any = object()


class _Pair(NamedTuple):
    first: object


_STORED = (MemberDescriptorType, type(_Pair.first))  # The descriptors of slots and of named tuples.
_PLAIN = (int, float, str, type(None), type(...))
_TENSOR_FACTS = frozenset({"shape", "ndim", "T", "mT", "data"})
_VIEWS = frozenset({"view", "reshape", "transpose", "permute", "t", "squeeze", "unsqueeze", "size", "dim"})
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def is_a(value: object, *kinds: type) -> bool:
    """Like `isinstance`, which would ask a proxy for its `__class__`, and so run its code."""
    return issubclass(type(value), kinds)


def scope_of(frame: Frame) -> Mapping[str, object]:
    return ChainMap(frame.locals, frame.live.f_globals)  # type: ignore[arg-type]


def attribute(owner: object, name: str) -> Any:
    """`owner.name` if it is stored somewhere. A property or a `__getattr__` gives `UNKNOWN`."""
    found = inspect.getattr_static(owner, name, UNKNOWN)
    if found is UNKNOWN:
        return registered_in(owner).get(name, UNKNOWN) if is_module(owner) else UNKNOWN
    if is_a(found, *_STORED) and not is_a(owner, type):
        try:
            return found.__get__(owner)
        except AttributeError:  # An empty slot.
            return UNKNOWN
    return UNKNOWN if is_a(found, property, GetSetDescriptorType) else found


def entries(container: object) -> Iterator[tuple[object, object]]:
    """The keys and values of a list, tuple or dictionary, whatever a subclass overrides."""
    stored: Any = attribute(container, "data") if is_a(container, UserDict) else container
    if is_a(stored, dict):
        yield from dict.items(stored)
    elif is_a(stored, list):
        yield from enumerate(list.__iter__(stored))
    elif is_a(stored, tuple):
        yield from enumerate(tuple.__iter__(stored))


def first_value(container: object) -> object:
    return next((value for _, value in entries(container)), None)


def peek(node: ast.AST | None, scope: Mapping[str, object]) -> Any:
    """The value of names, stored attributes and items, integer arithmetic and views; else `UNKNOWN`."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return scope.get(name, UNKNOWN)
        case ast.Attribute(inner, name):
            owner = peek(inner, scope)
            if is_tensor(owner) and name in _TENSOR_FACTS:
                return _on_tensor(owner, "__getattribute__", name)
            return UNKNOWN if owner is UNKNOWN else attribute(owner, name)
        case ast.Subscript(inner, key):
            return _item(peek(inner, scope), peek(key, scope))
        case ast.Tuple(parts) | ast.List(parts):
            values = [peek(part, scope) for part in parts]
            return values if isinstance(node, ast.List) else tuple(values)
        case ast.Slice(lower, upper, step):
            return slice(*(part and peek(part, scope) for part in (lower, upper, step)))
        case ast.UnaryOp(ast.USub(), inner):
            number = peek(inner, scope)
            return -number if type(number) in (int, float) else UNKNOWN
        case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
            first = peek(left, scope)
            second = peek(right, scope)
            is_safe = type(first) is int and type(second) is int and second != 0
            return _ARITHMETIC[type(sign)](first, second) if is_safe else UNKNOWN
        case ast.Call(ast.Attribute(inner, name), arguments, []) if name in _VIEWS:
            # Unlike `reshape`, `view` never copies.
            method = "view" if name == "reshape" else name
            return _on_tensor(peek(inner, scope), method, *(peek(part, scope) for part in arguments))
    return UNKNOWN


def _item(container: Any, key: Any) -> Any:
    if is_tensor(container):
        return _on_tensor(container, "__getitem__", key)
    if type(key) not in (int, str):
        return UNKNOWN
    if is_a(container, nn.Sequential, nn.ModuleList, nn.ModuleDict):
        children = children_of(container)
        container = children if type(key) is str else list(children.values())
    for kind in (list, tuple):
        if is_a(container, kind) and type(key) is int:
            length = kind.__len__(container)
            return kind.__getitem__(container, key) if -length <= key < length else UNKNOWN
    stored = attribute(container, "data") if is_a(container, UserDict) else container
    return dict.get(stored, key, UNKNOWN) if is_a(stored, dict) else UNKNOWN


def _on_tensor(tensor: object, method: str, *arguments: object) -> Any:
    """Call a tensor's method that copies no data. Return `UNKNOWN` if that is unsafe or fails."""
    if not is_tensor(tensor) or has_own_dispatch(tensor) or not _is_plain(arguments):
        return UNKNOWN
    try:
        with unobserved():
            if tensor.layout is not torch.strided or tensor.is_nested:
                return UNKNOWN
            return getattr(torch.Tensor, method)(tensor, *arguments)
    except (RuntimeError, IndexError, TypeError, ValueError):  # It may be the very operation that failed.
        return UNKNOWN


def _is_plain(value: Any) -> bool:
    """Return whether `value` as an index gives a view. A list, a tensor or a bool would copy data."""
    if type(value) is slice:
        return _is_plain((value.start, value.stop, value.step))
    if type(value) in (tuple, torch.Size):
        return all(map(_is_plain, value))
    return type(value) in _PLAIN

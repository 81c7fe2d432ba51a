"""Finds the objects of one kind that some variables lead to, without running any of the user's code."""

import dis
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import lru_cache
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from torch import Tensor

from torchdebug._introspect.peek import is_a
from torchdebug._introspect.values import SCALAR_TYPE_IDS, brief, items_of
from torchdebug._util.interpreter import is_library_file

Wanted = TypeVar("Wanted")

# What code works on is a few steps from a variable, and not far down a list.
_DEEPEST = 4
_MOST_ITEMS = 256
_MOST_OBJECTS = 5000


def reached(variables: Mapping[str, object], kind: type[Wanted]) -> dict[str, Wanted]:
    """Return what the variables lead to of this kind, each under its shortest name, such as `trainer.model`.

    The search follows containers, attributes, closures, and the global variables of the user's functions.
    """
    found: dict[str, Wanted] = {}
    pending: deque[tuple[str, Any, int]] = deque((name, value, 0) for name, value in variables.items())
    seen: set[int] = set()
    while pending and len(seen) < _MOST_OBJECTS:
        label, value, depth = pending.popleft()
        if id(value) in seen or id(type(value)) in SCALAR_TYPE_IDS:
            continue
        seen.add(id(value))
        if is_a(value, kind):
            found[label] = value
        elif depth < _DEEPEST:
            pending += [(inner, item, depth + 1) for inner, item in _parts_of(label, value)]
    return found


def _parts_of(label: str, value: Any) -> Iterator[tuple[str, object]]:
    if type(value) is FunctionType:
        yield from _variables_of(value)
    elif type(value) is MethodType:
        yield f"{label}.__self__", value.__self__
        yield label, value.__func__
    elif is_a(value, dict, list, tuple) or is_dataclass(type(value)):
        for key, item, is_field in islice(items_of(value), _MOST_ITEMS):
            yield f"{label}.{key}" if is_field else f"{label}[{brief(key)}]", item
    elif not is_a(value, Tensor, type, ModuleType):
        with suppress(AttributeError):
            for name, item in islice(object.__getattribute__(value, "__dict__").items(), _MOST_ITEMS):
                yield f"{label}.{name}", item


def _variables_of(function: FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not bound yet.
            yield name, cell.cell_contents
    if not is_library_file(function.__code__.co_filename):
        for name in _globals_in(function.__code__):
            if name in function.__globals__:
                yield name, function.__globals__[name]


@lru_cache(maxsize=1024)
def _globals_in(code: CodeType) -> tuple[str, ...]:
    """Return the globals that `code` reads. `co_names` would mix in the names of attributes."""
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _globals_in(constant)
    return tuple(names)

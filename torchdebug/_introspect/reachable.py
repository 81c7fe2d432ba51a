"""Finds the models that a piece of code can reach through its variables, without running any of it."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from torchdebug._introspect.peek import is_a
from torchdebug._introspect.values import SCALAR_TYPE_IDS, brief, items_of
from torchdebug._libraries import is_library_file
from torchdebug._torch_private.module_calls import is_module

# A model is a few steps from a variable, and not far down a list. One that is missed is named by its class.
_DEEPEST = 4
_MOST_ITEMS = 256
_MOST_OBJECTS = 5000


def models_reached(names: Iterable[str], namespace: Mapping[str, Any]) -> dict[str, nn.Module]:
    """Return the models that these variables lead to, each under its shortest name, such as `trainer.model`.

    The search follows containers, attributes, and the global variables of the user's own functions.
    """
    models: dict[str, nn.Module] = {}
    pending = deque((name, namespace[name], 0) for name in sorted(names) if name in namespace)
    seen: set[int] = set()
    while pending and len(seen) < _MOST_OBJECTS:
        label, value, depth = pending.popleft()
        if id(value) in seen or id(type(value)) in SCALAR_TYPE_IDS:
            continue
        seen.add(id(value))
        if is_module(value):
            models[label] = value
        elif depth < _DEEPEST:
            pending += [(inner, item, depth + 1) for inner, item in _parts_of(label, value)]
    return models


def _parts_of(label: str, value: Any) -> Iterator[tuple[str, object]]:
    if type(value) is FunctionType:
        yield from _globals_of(value)
    elif is_a(value, dict, list, tuple):
        for key, item, is_field in islice(items_of(value), _MOST_ITEMS):
            yield f"{label}.{key}" if is_field else f"{label}[{brief(key)}]", item
    elif type(value).__dictoffset__ and not is_a(value, Tensor, type, ModuleType):
        for name, item in islice(object.__getattribute__(value, "__dict__").items(), _MOST_ITEMS):
            yield f"{label}.{name}", item


def _globals_of(function: FunctionType) -> Iterator[tuple[str, object]]:
    if "__wrapped__" in vars(function):
        yield function.__name__, vars(function)["__wrapped__"]
    if not is_library_file(function.__code__.co_filename):
        for name in _names_in(function.__code__):
            if name in function.__globals__:
                yield name, function.__globals__[name]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)

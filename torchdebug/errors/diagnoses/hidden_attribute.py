"""An AttributeError inside a property, which `Module.__getattr__` reports as the property being missing."""

import ast
import difflib
import inspect
from collections.abc import Iterator
from functools import cached_property
from types import FunctionType

from torch import nn

from torchdebug._introspect.peek import UNKNOWN, attribute, entries, is_a, peek
from torchdebug._introspect.source import definition_of, quoted
from torchdebug._torch_private.module_calls import is_module, plain_attributes_of, registered_in
from torchdebug.errors.failure import Failure

_DEEPEST = 4


def diagnose(failure: Failure) -> Iterator[str]:
    frame = failure.frames[-1] if failure.frames else None
    if not (isinstance(failure.error, AttributeError) and frame and frame.code.co_name == "__getattr__"):
        return
    module = frame.receiver
    name = frame.locals.get("name")
    if not (is_module(module) and type(name) is str):
        return
    if getter := _getter(module, name):
        yield (
            f"{type(module).__name__}.{name} does exist: it is a property that raised an AttributeError of "
            "its own, which nn.Module hides."
        )
        yield from _missing(getter, module, _DEEPEST)
    elif close := _close_to(name, module):
        yield f"{type(module).__name__} has `{close}`; is that what `{name}` was meant to be?"


def _getter(owner: object, name: str) -> FunctionType | None:
    found = inspect.getattr_static(type(owner), name, None)
    getter = attribute(found, "func" if is_a(found, cached_property) else "fget")
    return getter if is_a(found, property, cached_property) and type(getter) is FunctionType else None


def _missing(getter: FunctionType, owner: object, depth: int) -> Iterator[str]:
    """The first attribute that `getter` reads and that is certainly not there."""
    definition = definition_of(getter.__code__)
    scope = dict(zip(getter.__code__.co_varnames[:1], [owner], strict=False))
    reads = [node for node in ast.walk(definition) if isinstance(node, ast.Attribute)] if definition else []
    stored = {ast.unparse(node) for node in reads if isinstance(node.ctx, ast.Store)}
    for node in sorted(reads, key=lambda node: (node.end_lineno, node.end_col_offset)):
        if (holder := peek(node.value, scope)) is UNKNOWN or ast.unparse(node) in stored:
            continue
        if (inner := _getter(holder, node.attr)) and depth:
            if found := list(_missing(inner, holder, depth - 1)):
                yield from found
                return
        elif _lacks(holder, node.attr):
            close = _close_to(node.attr, holder)
            hint = f"; there is `{close}`" if close else ""
            yield f"It reads {quoted(node)}, but {type(holder).__name__} has no `{node.attr}`{hint}."
            return


def _lacks(holder: object, name: str) -> bool:
    fallback = inspect.getattr_static(type(holder), "__getattr__", None)
    is_registered = is_module(holder) and name in registered_in(holder)
    is_stored = inspect.getattr_static(holder, name, UNKNOWN) is not UNKNOWN
    return fallback in (None, nn.Module.__getattr__) and not (is_registered or is_stored)


def _close_to(name: str, holder: object) -> str | None:
    if is_module(holder):
        names = [*plain_attributes_of(holder), *registered_in(holder)]
    else:
        has_dictionary = bool(type(holder).__dictoffset__)
        stored = object.__getattribute__(holder, "__dict__") if has_dictionary else {}
        names = [key for key, _ in entries(stored) if type(key) is str]
    return next(iter(difflib.get_close_matches(name, names[:1000], n=1, cutoff=0.7)), None)

"""Whether a value fits a type annotation. No iterator is consumed and no property runs."""

import ast
import collections.abc
import dis
import gc
import inspect
import re
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from torchdebug._introspect.peek import is_a
from torchdebug._introspect.values import brief, first_items, length_of, type_name
from torchdebug._util.describe import is_tensor

_MOST_ITEMS = 10_000
_DEEPEST = 20
_PROMOTIONS: dict[type, tuple[type, ...]] = {float: (float, int), complex: (complex, float, int)}
_HARMLESS = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Tuple, ast.List, ast.BinOp, ast.BitOr)
_QUALIFIERS = (typing.Annotated, typing.Required, typing.NotRequired, typing.Final, typing.ClassVar)
_MODULE_PREFIX = re.compile(r"\b(?:\w+\.)+(?=[A-Za-z_])")


def shared_sizes() -> AbstractContextManager[object]:
    """Inside the block, a size that jaxtyping annotations name must be the same in all of them."""
    jaxtyping = sys.modules.get("jaxtyping")
    return nullcontext() if jaxtyping is None else jaxtyping.jaxtyped("context")


def name_of(annotation: Any) -> str:
    """Spell an annotation without its modules, as in `list[Tensor] | None`."""
    if isinstance(annotation, tuple):
        return " | ".join(map(name_of, annotation))
    if isinstance(annotation, type) and typing.get_origin(annotation) is None:
        return annotation.__name__
    return _MODULE_PREFIX.sub("", str(annotation))


def mismatch(name: str, value: object, annotation: Any) -> str | None:
    """Return a sentence such as `x should be Tensor, but is list of 3 items`, or None if `value` fits."""
    if fits(value, annotation):
        return None
    found = brief(value)
    if not found.startswith(type_name(value)) and value is not None:
        found = f"{type_name(value)} {found}"
    with shared_sizes():
        fits_alone = fits(value, annotation)
    if fits_alone:
        found += "; an earlier variable gave a named size another value"
    elif (part := _misfit_item(value, annotation)) is not None:
        found += f", with {part}"
    return f"{name} should be {name_of(annotation)}, but is {found}"


def fits(value: Any, annotation: Any, depth: int = 0) -> bool:
    """Return whether `value` fits `annotation`. Raises TypeError if that is not a type.

    What cannot be checked at run time, such as a type variable, counts as fitting.
    """
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if annotation is Any or depth > _DEEPEST or isinstance(annotation, typing.TypeVar):
        return True
    if annotation is None:
        return value is None
    if isinstance(annotation, tuple) or origin in (typing.Union, types.UnionType):
        return any(fits(value, option, depth + 1) for option in arguments or annotation)
    if origin in _QUALIFIERS:
        return fits(value, arguments[0], depth + 1)
    if origin is typing.Literal:
        return any(type(value) is type(option) and value == option for option in arguments)
    if isinstance(annotation, typing.NewType):
        return fits(value, annotation.__supertype__, depth + 1)
    if type_name(origin or annotation) == "TypeAliasType":
        return fits(value, annotation.__value__, depth + 1)
    kind = origin or annotation
    if not isinstance(kind, type):
        if depth == 0:
            raise TypeError(f"expected a type such as torch.Tensor or list[int], not {brief(annotation)}")
        return True
    if not _is_instance(value, kind):
        return False
    if is_typed_dict(kind) and not kind.__required_keys__ <= dict.keys(value):  # type: ignore[attr-defined]
        return False
    if origin is tuple and arguments and ... not in arguments and length_of(value) != len(arguments):
        return False
    return all(fits(item, wanted, depth + 1) for _, item, wanted in _typed_items(value, annotation))


def is_typed_dict(kind: object) -> bool:
    """Like `typing.is_typeddict`, but also true for the TypedDicts of typing_extensions."""
    return isinstance(kind, type) and issubclass(kind, dict) and hasattr(kind, "__required_keys__")


def hints_of(kind: type) -> dict[str, Any]:
    """A class's annotations. One that names something out of reach stays a string."""
    hints: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        names = getattr(sys.modules.get(base.__module__), "__dict__", {})
        hints |= {name: _resolved(hint, names) for name, hint in _annotations(base).items()}
    return hints


def contradictions(frame: types.FrameType, variables: Mapping[str, object]) -> Iterator[str]:
    """A sentence for each argument in `frame` that contradicts its annotation."""
    function = _function_of(frame)
    if function is None:
        return
    parameters = _default_values(function)
    reassigned = _assigned_so_far(frame)
    with shared_sizes():
        for name, hint in _annotations(function).items():
            if name not in parameters or name in reassigned or name not in variables:
                continue
            if variables[name] is parameters[name]:  # `mask: Tensor = None` is common, and harms no one.
                continue
            try:
                sentence = mismatch(name, variables[name], _resolved(hint, frame.f_globals))
            except Exception:  # An annotation may be any object at all.
                continue
            if sentence:
                yield f"Argument contradicts its annotation: {sentence}."


def _is_instance(value: object, kind: type) -> bool:
    if is_typed_dict(kind):
        return is_a(value, dict)
    if typing.Protocol in kind.__bases__:
        members = {name for name in vars(kind) if not name.startswith("_")} | set(_annotations(kind))
        return all(inspect.getattr_static(value, name, ...) is not ... for name in members)
    if type(kind) is type(torch.FloatTensor):  # People write it for any device and any precision.
        wanted = kind.dtype
        return is_tensor(value) and (
            value.dtype is wanted or (value.is_floating_point() and wanted.is_floating_point)
        )
    if type(kind).__module__.startswith("jaxtyping"):
        return isinstance(value, kind)
    return is_a(value, *_PROMOTIONS.get(kind, (kind,)))


def _typed_items(value: object, annotation: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yield (key or index, value, expected type) for all in a container that `annotation` gives a type."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if is_typed_dict(annotation):
        hints = hints_of(annotation)
        yield from ((key, item, hints.get(key, Any)) for key, item in first_items(value, _MOST_ITEMS))
    elif isinstance(origin, type) and issubclass(origin, collections.abc.Iterable) and arguments:
        for index, (key, item) in enumerate(first_items(value, _MOST_ITEMS)):
            if origin is tuple and ... not in arguments:
                yield key, item, arguments[min(index, len(arguments) - 1)]
            elif is_a(value, Mapping):
                yield key, key, arguments[0]
                if len(arguments) > 1:  # `Counter[str]` has no type for its values.
                    yield key, item, arguments[1]
            else:
                yield key, item, arguments[0]


def _misfit_item(value: object, annotation: Any) -> str | None:
    for key, item, wanted in _typed_items(value, annotation):
        if not fits(item, wanted, 1):
            return f"{brief(item)} at [{brief(key)}]"
    return None


def _annotations(owner: Any) -> dict[str, Any]:
    if sys.version_info >= (3, 14):  # They are evaluated only now, and may name what was never imported.
        import annotationlib

        return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(owner)


def _resolved(hint: Any, names: dict[str, Any]) -> Any:
    """Evaluate a string annotation, unless that would call something."""
    for _ in range(2):  # Quoted, under `from __future__ import annotations`.
        if isinstance(hint, typing.ForwardRef):
            hint = hint.__forward_arg__
        if isinstance(hint, str):
            try:
                nodes = ast.walk(ast.parse(hint, mode="eval").body)
                if all(isinstance(node, (*_HARMLESS, ast.Load)) for node in nodes):
                    hint = eval(hint, names)
            except Exception:
                break
    return hint


def _function_of(frame: types.FrameType) -> types.FunctionType | None:
    """Find the function that `frame` is a call of, by its code object. None if it takes no arguments."""
    if not frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount:
        return None
    # A finished frame shows the collector what it refers to, which saves searching the whole heap.
    for search, start in ((gc.get_referents, frame), (gc.get_referrers, frame.f_code)):
        for found in search(start):
            if type(found) is types.FunctionType and found.__code__ is frame.f_code:
                return found
    return None


def _default_values(function: types.FunctionType) -> dict[str, object]:
    """Return each named parameter's default, or `Parameter.empty` where it has none."""
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    defaults: dict[str, object] = dict.fromkeys(names, inspect.Parameter.empty)
    positional = names[: code.co_argcount]
    defaults.update(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    defaults.update(function.__kwdefaults__ or {})
    return defaults


def _assigned_so_far(frame: types.FrameType) -> set[str]:
    """Return the locals that were assigned before the current line, and so may no longer be arguments."""
    names: set[str] = set()
    for step in dis.get_instructions(frame.f_code):
        if step.offset < frame.f_lasti and step.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            # Python 3.13 fuses two instructions into one, such as STORE_FAST_LOAD_FAST.
            operands = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            names.update(operands[: step.opname.count("STORE")])
    return names

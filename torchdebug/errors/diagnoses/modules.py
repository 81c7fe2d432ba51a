"""Diagnoses for mistakes in how a module is written or called."""

import ast
import difflib
import inspect
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from types import FunctionType

from torch import nn

from torchdebug._introspect.module_paths import class_name
from torchdebug._introspect.peek import UNKNOWN, attribute, is_a, peek
from torchdebug._introspect.source import definition_of, place_of, quoted
from torchdebug._torch_private.module_calls import is_module, plain_attributes_of, registered_in
from torchdebug.errors.diagnoses.wrappers import wrapped_attribute
from torchdebug.errors.failure import Failure
from torchdebug.errors.variables import tensors_among, values_in

_FEWEST_TURNS = 20


def misuse(failure: Failure) -> Iterator[str]:
    """Explain a module without a `forward`, or a module's class that was called in place of an instance."""
    if 'missing the required "forward"' in failure.message and failure.calls:
        yield from _no_forward(failure)
    elif isinstance(call := failure.place.node, ast.Call):
        yield from _class_called(failure, call)


def _no_forward(failure: Failure) -> Iterator[str]:
    module = failure.calls[-1].module
    name = class_name(module)
    kinds = type(module).__mro__
    methods = [method for kind in kinds[: kinds.index(nn.Module)] for method in vars(kind)]
    constructor = getattr(attribute(module, "__init__"), "__code__", None)
    if is_a(module, nn.ModuleList, nn.ModuleDict):
        container = failure.name_of(failure.calls[-1])
        yield f"{container} only holds layers. Call them one by one, or use nn.Sequential."
    elif close := difflib.get_close_matches("forward", methods, n=1, cutoff=0.75):
        yield f"{name} has no `forward`, but it has `{close[0]}`. Rename that to `forward`."
    elif constructor and any(getattr(each, "co_name", "") == "forward" for each in constructor.co_consts):
        yield f"The `forward` of {name} is indented too far, so it is inside `__init__`."


def _class_called(failure: Failure, call: ast.Call) -> Iterator[str]:
    kind = peek(call.func, failure.scope)
    if not (is_a(kind, type) and issubclass(kind, nn.Module)):
        return
    given = tensors_among(values_in(call.args, failure.scope))
    if "Boolean value of Tensor" in failure.message and failure.inside("torch.nn.modules.loss", "__init__"):
        example = f"criterion = nn.{kind.__name__}()"
    elif "__init__() takes 1 positional" in failure.message and given:
        example = f"model = {kind.__name__}()"
    else:
        return
    yield (
        f"{quoted(call.func)} is a class, so the tensors went to its constructor. "
        f"Make an instance first, `{example}`, and call that."
    )


def missing_attribute(failure: Failure) -> Iterator[str]:
    """Explain a misspelt or wrapped attribute, or a property whose AttributeError `nn.Module` hides."""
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
        yield from _missing(getter, module)
    elif sentence := wrapped_attribute(module, name):
        yield sentence
    elif close := _close_to(name, module):
        yield f"{type(module).__name__} has `{close}`; is that what `{name}` was meant to be?"


def _getter(owner: object, name: str) -> FunctionType | None:
    found = inspect.getattr_static(type(owner), name, None)
    getter = attribute(found, "func" if is_a(found, cached_property) else "fget")
    return getter if is_a(found, property, cached_property) and type(getter) is FunctionType else None


def _missing(getter: FunctionType, module: nn.Module) -> Iterator[str]:
    """Name the first attribute that `getter` reads and that is certainly not there."""
    definition = definition_of(getter.__code__)
    if definition is None:
        return
    scope = {getter.__code__.co_varnames[0]: module}
    nodes = [node for node in ast.walk(definition) if isinstance(node, ast.Attribute)]
    stored = {ast.unparse(node) for node in nodes if isinstance(node.ctx, ast.Store)}
    for node in sorted(nodes, key=lambda node: (node.end_lineno, node.end_col_offset)):
        holder = peek(node.value, scope)
        if holder is not UNKNOWN and ast.unparse(node) not in stored and _lacks(holder, node.attr):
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
    """Return the attribute of a module that `name` may be a misspelling of."""
    names = [*plain_attributes_of(holder), *registered_in(holder)] if is_module(holder) else []
    return next(iter(difflib.get_close_matches(name, names[:1000], n=1, cutoff=0.7)), None)


def recursion(failure: Failure) -> Iterator[str]:
    if not isinstance(failure.error, RecursionError) or not failure.calls:
        return
    [(key, turns)] = Counter(id(call.module) for call in failure.calls).most_common(1)
    if turns < _FEWEST_TURNS:
        return
    first, again, *_ = (call for call in failure.calls if id(call.module) == key)
    node = place_of(again.caller).node if again.caller else None
    through = f", through {quoted(node)}" if node else ""
    is_self_call = isinstance(node, ast.Call) and ast.unparse(node.func) == "self"
    hint = " Calling a module runs its `forward` and its hooks." if is_self_call else ""
    name = failure.name_of(first)
    yield f"{name} is called again from inside its own call{through}, and never returns.{hint}"

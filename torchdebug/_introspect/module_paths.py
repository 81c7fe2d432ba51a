"""Walks a model's submodules, and finds the path to one, without running any of their code."""

import ast
import inspect
import re
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from types import CodeType, FunctionType
from typing import Any, cast

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from torchdebug._introspect.frames import Frame
from torchdebug._introspect.peek import attribute, entries, is_a, peek, scope_of
from torchdebug._introspect.scripted import is_scripted, script_name
from torchdebug._introspect.source import Function, definition_of, last_binding, place_of
from torchdebug._torch_private.module_calls import children_of, is_module, plain_attributes_of, tensors_of

ROOT = "(root)"

_MOST_ROUTES = 64
_LONGEST_DETOUR = 2  # How many steps longer than the shortest a route may be.
_MOST_ENTRIES = 1000


@dataclass(frozen=True)
class Route:
    """A way from one module down to another."""

    path: str
    """`encoder.layers.2`; `experts[0]` for a module in a plain list; empty for the module itself."""
    registered: bool = True
    """False where `.to()` and `.parameters()` do not get there."""

    def then(self, step: "Route") -> "Route":
        return Route(join_path(self.path, step.path), self.registered and step.registered)


def modules_in(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, but it runs no override and has no limit on depth."""
    seen = set()
    pending = [("", root)]
    while pending:
        path, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            children = reversed(children_of(module).items())
            pending += [(join_path(path, name), child) for name, child in children]


def join_path(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def module_at(root: nn.Module, path: str) -> nn.Module | None:
    """Like `get_submodule`, but it runs no override, and returns None if there is no such module."""
    for name in filter(None, path.split(".")):
        if (child := children_of(root).get(name)) is None:
            return None
        root = child
    return root


def weights_in(root: nn.Module) -> Iterator[Tensor]:
    """Yield the parameters and buffers of `root` and of its submodules."""
    for _, module in modules_in(root):
        yield from tensors_of(module).values()


def class_name(module: nn.Module) -> str:
    return script_name(module) if is_scripted(module) else type(module).__name__


def forward_code(module: nn.Module) -> CodeType | None:
    function = attribute(module, "forward")
    function = inspect.unwrap(function) if type(function) is FunctionType else None
    return function.__code__ if type(function) is FunctionType else None


def forward_definition(module: nn.Module) -> Function | None:
    """Return the syntax tree of the module's `forward`. None for torch's own modules, or without source."""
    code = forward_code(module)
    if code is None or type(module).__module__.startswith("torch."):
        return None
    return definition_of(code)


def modules_along(root: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The modules that are called on the way down `path`, with their paths. `root` is left out."""
    steps = path.split(".") if path else []
    for depth, name in enumerate(steps, 1):
        if (child := children_of(root).get(name)) is None:
            return
        root = child
        if class_name(root) not in ("ModuleList", "ModuleDict"):
            yield ".".join(steps[:depth]), root


def routes_to(target: nn.Module, parent: nn.Module) -> list[Route]:
    """The ways from `parent` down to `target`, shortest first. Registered ones, if there are any."""
    if target is parent:
        return [Route("")]
    return _search(target, parent, plain=False) or _search(target, parent, plain=True)


def routes_taken(routes: list[Route], caller: Frame) -> list[Route]:
    """Return those of a shared module's `routes` that agree best with the code that called it."""
    if len(routes) < 2:
        return routes
    words = words_of_call(caller)

    def agreement(route: Route) -> tuple[int, int]:
        steps = re.findall(r"[^.\[\]']+", route.path)
        return sum(step in words for step in steps), -len(steps)

    best = max(map(agreement, routes))
    return [route for route in routes if agreement(route) == best]


def words_of_call(caller: Frame) -> set[str]:
    """Return the names, attributes and keys by which the code in `caller` got hold of what it called."""
    place = place_of(caller)
    scope = scope_of(caller)
    call = place.node
    if not isinstance(call, ast.Call):
        return set()
    # `checkpoint(self.body, x)` names the module in an argument.
    is_passed = call.args and is_module(peek(call.args[0], scope)) and not is_module(peek(call.func, scope))
    parts: list[ast.expr] = [call.args[0] if is_passed else call.func]
    if isinstance(parts[0], ast.Name):
        binding = last_binding(place.scope, parts[0].id, call.lineno)
        if isinstance(binding, ast.For):
            parts += [binding.target, binding.iter]
        elif isinstance(binding, ast.Assign):
            parts.append(binding.value)
    words = set()
    for node in (node for part in parts for node in ast.walk(part)):
        if isinstance(node, ast.Name | ast.Attribute):
            words.add(node.id if isinstance(node, ast.Name) else node.attr)
        value = peek(node, scope)
        if type(value) in (int, str):
            words.add(str(value))
        if isinstance(node, ast.Subscript):  # `layers[-1]` has a path that counts from the start.
            index = peek(node.slice, scope)
            container = peek(node.value, scope)
            if type(index) is int and index < 0 and is_module(container):
                words.add(str(len(children_of(container)) + index))
    return words


def _search(target: nn.Module, parent: nn.Module, *, plain: bool) -> list[Route]:
    """Search breadth first. With `plain`, also go through plain attributes, lists and dictionaries."""
    found: list[Route] = []
    seen = {id(parent)}
    pending = deque([(Route(""), parent, 0)])
    deepest = sys.maxsize
    while pending and len(found) < _MOST_ROUTES and pending[0][2] <= deepest:
        route, module, depth = pending.popleft()
        steps = [(Route(name), child) for name, child in children_of(module).items()]
        if plain:
            steps += _unregistered(module)
        for step, child in steps:
            if child is target:
                found.append(route.then(step))
                deepest = min(deepest, depth + _LONGEST_DETOUR)
            elif id(child) not in seen:
                seen.add(id(child))
                pending.append((route.then(step), child, depth + 1))
    return found


def _unregistered(module: nn.Module) -> Iterator[tuple[Route, nn.Module]]:
    def inside(path: str, value: object, depth: int) -> Iterator[tuple[Route, nn.Module]]:
        if is_module(value):
            yield Route(path, registered=False), value
        elif depth and is_a(value, list, tuple, dict):
            for key, item in islice(entries(value), _MOST_ENTRIES):
                if type(key) in (int, str):
                    yield from inside(f"{path}[{key!r}]", item, depth - 1)

    for name, value in plain_attributes_of(module).items():
        yield from inside(name, value, depth=2)


class _ModuleReference(WeakIdRef):
    # Torch's own looks for an attribute of tensors, which would run a module's `__getattr__`.
    __call__ = weakref.ref.__call__


def module_table() -> dict[nn.Module, Any]:
    """Return an empty table that goes by identity, as the hash of a torchmetrics module changes."""
    return cast(dict[nn.Module, Any], WeakIdKeyDictionary(ref_type=_ModuleReference))

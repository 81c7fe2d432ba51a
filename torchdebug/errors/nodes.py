"""The nodes of an autograd graph, and the module that each is nearest to."""

import ast
import heapq
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

import torch
from torch import nn
from torch.autograd.graph import Node

from torchdebug._introspect.layer_names import Layer
from torchdebug._introspect.module_paths import (
    class_name,
    forward_code,
    forward_definition,
    join_path,
    modules_along,
    weights_in,
)
from torchdebug._introspect.peek import is_a
from torchdebug._torch_private.dispatch import without_overrides
from torchdebug._torch_private.module_calls import children_of
from torchdebug._torch_private.sequence import number_of
from torchdebug._torch_private.storages import field_of
from torchdebug.errors.variables import Variables

_OPERATORS: dict[type, tuple[str, ...]] = {
    ast.Mult: ("mul",),
    ast.Div: ("div",),
    ast.Pow: ("pow",),
    ast.MatMult: ("mm", "bmm"),
}
_PREPARES_A_WEIGHT = re.compile(r"(T|Transpose|Permute|View|Expand|ToCopy|Unsqueeze|Split\w*)Backward")


def node_of(tensor: torch.Tensor) -> Node | None:
    with without_overrides():
        node: Node | None = field_of(tensor, "grad_fn")
    return node


def age_of(node: Node) -> int:
    """Counts the nodes as forward makes them; backward takes the highest first. -1 for that of a leaf."""
    number = number_of(node)
    return -1 if number is None else number


def node_name(node: Node) -> str:
    return node.name().rpartition("::")[2]


def _last_with_parameters(node: Node, variables: Variables) -> Layer | None:
    """The last module to have used a parameter on the way to `node`."""
    seen = {node}
    pending = [(0, id(node), node)]
    while pending:
        for following in _inputs(heapq.heappop(pending)[2]):
            if owner := variables.owners.get(id(getattr(following, "variable", None))):
                return owner[0]
            if following not in seen:
                seen.add(following)
                heapq.heappush(pending, (-age_of(following), id(following), following))
    return None


def last_layer_before(tensor: torch.Tensor, variables: Variables) -> Layer | None:
    """Return the last layer with parameters that `tensor` was computed through, if it has a graph."""
    node = node_of(tensor)
    return _last_with_parameters(node, variables) if node else None


def nearest_module(node: Node, variables: Variables) -> Layer | None:
    """The module whose parameter `node` uses; else one just after the last such that has its operation."""
    before = _last_with_parameters(node, variables)
    if before is None or _uses_a_parameter(node):
        return before
    operation = re.sub(r"^native|backward\d*$", "", node_name(node).lower())
    for path, module in _following(before):
        if operation in _operations_in(module):
            return replace(before, path=path)
    return before


def _operations_in(module: nn.Module) -> set[str]:
    """Return the words of a module's class name and of its `forward`, spelt as in the names of nodes."""
    words = [class_name(module)]
    if code := forward_code(module):
        words += code.co_names
    if definition := forward_definition(module):
        for node in ast.walk(definition):
            words += _OPERATORS.get(type(node), ())
    return {word.replace("_", "").lower() for word in words}


def _following(start: Layer) -> Iterator[tuple[str, nn.Module]]:
    """The modules that can run after `start` without using a parameter, nearest first."""
    modules = dict(modules_along(start.model, start.path)) | {"": start.model}
    path = start.path
    if path in modules:
        yield path, modules[path]
    while path:
        path, _, name = path.rpartition(".")
        if (parent := modules.get(path)) is None:
            continue
        children = [(join_path(path, key), child) for key, child in children_of(parent).items()]
        if is_a(parent, nn.Sequential):
            later = children[list(children_of(parent)).index(name) + 1 :]
            weightless = list(takewhile(lambda child: _has_no_weights(child[1]), later))
            yield from weightless
            if len(weightless) < len(later):
                yield later[len(weightless)]
                return
        else:
            yield from (child for child in children if _has_no_weights(child[1]))
            yield path, parent


def _has_no_weights(module: nn.Module) -> bool:
    return next(weights_in(module), None) is None


def _uses_a_parameter(node: Node) -> bool:
    return any(
        is_a(getattr(following, "variable", None), nn.Parameter)
        or (_PREPARES_A_WEIGHT.match(node_name(following)) and _uses_a_parameter(following))
        for following in _inputs(node)
    )


def _inputs(node: Node) -> list[Node]:
    return [following for following, _ in node.next_functions if following is not None]

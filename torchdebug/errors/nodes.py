"""The nodes of an autograd graph, and the module that each is nearest to."""

import ast
import heapq
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import nn
from torch.autograd.graph import Node

from torchdebug._introspect.module_paths import ROOT, class_name, forward_code, modules_along, modules_in
from torchdebug._introspect.peek import is_a
from torchdebug._introspect.source import definition_of
from torchdebug._torch_private.dispatch import without_overrides
from torchdebug._torch_private.module_calls import children_of, tensors_of
from torchdebug._torch_private.sequence import number_of
from torchdebug._torch_private.storages import field_of
from torchdebug.errors.findings import Location
from torchdebug.errors.variables import Variables

_OPERATORS: dict[type, tuple[str, ...]] = {
    ast.Mult: ("mul",),
    ast.Div: ("div",),
    ast.Pow: ("pow",),
    ast.MatMult: ("mm", "bmm"),
}
_PREPARES_A_WEIGHT = re.compile(r"(T|Transpose|Permute|View|Expand|ToCopy|Unsqueeze|Split\w*)Backward")


@dataclass(frozen=True)
class Nearby:
    """The module nearest to a node."""

    model: nn.Module
    path: str

    @property
    def modules(self) -> list[tuple[str, nn.Module]]:
        return [(ROOT, self.model), *modules_along(self.model, self.path)]

    def location(self, operation: str) -> Location:
        return Location(
            operation, tuple((f"{class_name(each)}.forward", path) for path, each in self.modules)
        )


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


def last_with_parameters(node: Node, variables: Variables) -> Nearby | None:
    """The last module to have used a parameter on the way to `node`."""
    seen = {node}
    pending = [(0, id(node), node)]
    while pending:
        for following in _inputs(heapq.heappop(pending)[2]):
            if owner := variables.owners.get(id(getattr(following, "variable", None))):
                return Nearby(*owner[:2])
            if following not in seen:
                seen.add(following)
                heapq.heappush(pending, (-age_of(following), id(following), following))
    return None


def nearest_module(node: Node, variables: Variables) -> Nearby | None:
    """The module whose parameter `node` uses; else one just after the last such that has its operation."""
    before = last_with_parameters(node, variables)
    if before is None or _uses_a_parameter(node):
        return before
    operation = re.sub(r"^native|backward\d*$", "", node_name(node).lower())
    for path, module in _following(before):
        if operation in _operations_in(module):
            return Nearby(before.model, path)
    return before


def _operations_in(module: nn.Module) -> set[str]:
    """The words of a module's name and of its `forward`, spelt as in the names of nodes."""
    code = forward_code(module)
    words = [class_name(module), *(code.co_names if code else ())]
    if code and not type(module).__module__.startswith("torch.") and (definition := definition_of(code)):
        words += [word for node in ast.walk(definition) for word in _OPERATORS.get(type(node), ())]
    return {word.replace("_", "").lower() for word in words}


def _following(start: Nearby) -> Iterator[tuple[str, nn.Module]]:
    """The modules that can run after `start` without using a parameter, nearest first."""
    modules = dict(start.modules) | {"": start.model}
    path = start.path
    if path in modules:
        yield path, modules[path]
    while path:
        path, _, name = path.rpartition(".")
        if (parent := modules.get(path)) is None:
            continue
        children = [(f"{path}.{key}".lstrip("."), child) for key, child in children_of(parent).items()]
        if is_a(parent, nn.Sequential):
            later = children[list(children_of(parent)).index(name) + 1 :]
            bare = list(takewhile(lambda child: _is_bare(child[1]), later))
            yield from bare
            if len(bare) < len(later):
                yield later[len(bare)]
                return
        else:
            yield from (child for child in children if _is_bare(child[1]))
            yield path, parent


def _is_bare(module: nn.Module) -> bool:
    return not any(tensors_of(part) for _, part in modules_in(module))


def _uses_a_parameter(node: Node) -> bool:
    return any(
        is_a(getattr(following, "variable", None), nn.Parameter)
        or (_PREPARES_A_WEIGHT.match(node_name(following)) and _uses_a_parameter(following))
        for following in _inputs(node)
    )


def _inputs(node: Node) -> list[Node]:
    return [following for following, _ in node.next_functions if following is not None]

"""Locating an error in backward from the graph alone, with no hooks and no second run."""

import ast
import heapq
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.utils.hooks import BackwardHook

from torchdebug._describe import is_tensor
from torchdebug._oom import is_sticky
from torchdebug._text import plain_message
from torchdebug._torch_private.backward_frames import backward_in, checkpointed_function
from torchdebug._torch_private.dispatch import without_overrides
from torchdebug._torch_private.graph import SavedValue, saved_values, walk
from torchdebug._torch_private.module_calls import children_of, tensors_of
from torchdebug._torch_private.sequence import number_of
from torchdebug.errors.findings import Findings, Location
from torchdebug.errors.frames import Frame
from torchdebug.errors.peek import attribute, is_a
from torchdebug.errors.routes import ROOT, class_name, forward_code, modules_along, modules_in
from torchdebug.errors.source import definition_of
from torchdebug.errors.variables import Variables

OVERWRITTEN = "modified by an inplace operation"
FREED = "backward through the graph a second time"

_OPERATORS: dict[type, tuple[str, ...]] = {
    ast.Mult: ("mul",),
    ast.Div: ("div",),
    ast.Pow: ("pow",),
    ast.MatMult: ("mm", "bmm"),
}
_NAMED_NODE = re.compile(r"Function '?(\w+)'? returned")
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


@dataclass(frozen=True)
class Backward:
    """The backward pass that an error came out of."""

    error: BaseException
    roots: tuple[torch.Tensor, ...]
    retains_graph: bool
    inner_frames: Sequence[Frame]
    """Those of Python code that the engine called: custom functions, hooks, recomputation."""
    variables: Variables

    @classmethod
    def of(cls, error: BaseException, frames: Sequence[Frame], variables: Variables) -> "Backward | None":
        for index in reversed(range(len(frames))):
            if started := backward_in(frames[index].live):
                roots = tuple(root for root in started[0] if is_tensor(root))
                return cls(error, roots, started[1], frames[index + 1 :], variables)
        return None

    @cached_property
    def nodes(self) -> list[Node]:
        """In the order in which the engine runs them."""
        return sorted(walk(map(node_of, self.roots)), key=age_of, reverse=True)

    @cached_property
    def overwritten(self) -> tuple[Node, SavedValue] | None:
        if OVERWRITTEN not in self._message:
            return None
        found = ((node, saved) for node in self.nodes for saved in saved_values(node))
        return next((each for each in found if OVERWRITTEN in (each[1].problem or "")), None)

    @cached_property
    def node(self) -> Node | None:
        """The one that failed, where the graph shows it."""
        if self.overwritten:
            return self.overwritten[0]
        for frame in self.inner_frames:
            if frame.library == "torch" and is_a(frame.receiver, torch.autograd.function.BackwardCFunction):
                return frame.receiver  # type: ignore[return-value]
        is_in_hook = any(frame.library != "torch" for frame in self.inner_frames)
        is_recomputing = any(checkpointed_function(frame.live) for frame in self.inner_frames)
        if is_in_hook or is_recomputing or FREED in self._message or is_sticky(self.error):
            return None
        # The engine frees what each node saved once the node has run, so the first one intact has failed.
        if named := _NAMED_NODE.search(self._message):
            namesakes = [node for node in self.nodes if node_name(node) == named[1]]
            if len(namesakes) == 1:
                return namesakes[0]
            return None if self.retains_graph else next(filter(_is_intact, namesakes), None)
        return None if self.retains_graph else next(filter(_is_intact, self.nodes), None)

    @cached_property
    def nearby(self) -> Nearby | None:
        if self.node is not None:
            return nearest_module(self.node, self.variables)
        callers = (frame.locals.get("self") for frame in self.inner_frames if frame.runs("torch.utils.hooks"))
        hooked = [attribute(caller, "module") for caller in callers if is_a(caller, BackwardHook)]
        parts = self.variables.modules if hooked else ()
        return next((Nearby(model, path) for model, path, part in parts if part is hooked[-1]), None)

    @cached_property
    def location(self) -> Location | None:
        """Exact under a tracer, and otherwise the nearest module."""
        is_in_hook = any(frame.runs("torch.utils.hooks") for frame in self.inner_frames)
        if (findings := Findings.of(self.error)) and findings.failed and not is_in_hook:
            return findings.failed
        if self.node is None:
            return self.nearby.location("a backward hook") if self.nearby else None
        name = node_name(self.node)
        return self.nearby.location(name) if self.nearby else Location(name, ())

    @cached_property
    def _message(self) -> str:
        return plain_message(self.error)


def node_of(tensor: torch.Tensor) -> Node | None:
    try:
        with without_overrides():
            return tensor.grad_fn
    except RuntimeError:  # A view whose base was changed in a way that autograd forbids.
        return None


def age_of(node: Node) -> int:
    """Counts the nodes as forward makes them; backward takes the highest first. -1 for that of a leaf."""
    number = number_of(node)
    return -1 if number is None else number


def node_name(node: Node) -> str:
    return node.name().rpartition("::")[2]


def last_with_parameters(node: Node, variables: Variables) -> Nearby | None:
    """The last module to have used a parameter on the way to `node`."""
    seen, pending = {node}, [(0, id(node), node)]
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


def _is_intact(node: Node) -> bool:
    return any(saved.problem is None for saved in saved_values(node))

"""Finds the module that made an autograd node, and the node that failed in backward.

It needs only the graph: no hooks and no second run.
"""

import ast
import heapq
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.utils.hooks import BackwardHook

from torchdebug._introspect.frames import Frame
from torchdebug._introspect.layer_names import Layer
from torchdebug._introspect.module_paths import (
    class_name,
    forward_code,
    forward_definition,
    join_path,
    modules_along,
    weights_in,
)
from torchdebug._introspect.peek import attribute, is_a
from torchdebug._torch_private.dispatch import without_overrides
from torchdebug._torch_private.frames import backward_in, checkpointed_function
from torchdebug._torch_private.graph import SavedValue, number_of, saved_values, walk
from torchdebug._torch_private.module_calls import children_of
from torchdebug._torch_private.storages import field_of
from torchdebug._util.describe import is_tensor
from torchdebug._util.oom import is_sticky, out_of_memory
from torchdebug._util.text import plain_message
from torchdebug.errors.losses import comes_before_any_layer
from torchdebug.errors.trace_result import Location, TraceResult
from torchdebug.errors.variables import Variables

_OPERATORS: dict[type, tuple[str, ...]] = {
    ast.Mult: ("mul",),
    ast.Div: ("div",),
    ast.Pow: ("pow",),
    ast.MatMult: ("mm", "bmm"),
}
_PREPARES_A_WEIGHT = re.compile(r"(T|Transpose|Permute|View|Expand|ToCopy|Unsqueeze|Split\w*)Backward")
OVERWRITTEN = "modified by an inplace operation"
FREED = "backward through the graph a second time"

_NAMED_NODE = re.compile(r"Function '?(\w+)'? returned")


def node_of(tensor: torch.Tensor) -> Node | None:
    with without_overrides():
        node: Node | None = field_of(tensor, "grad_fn")
    return node


def age_of(node: Node) -> int:
    """Return the node's sequence number, which grows as forward goes on. A leaf's node has -1."""
    number = number_of(node)
    return -1 if number is None else number


def node_name(node: Node) -> str:
    return node.name().rpartition("::")[2]


def _last_with_parameters(node: Node, variables: Variables) -> Layer | None:
    """Return the last module to have used a parameter on the way to `node`."""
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
    """Guess which module made `node`.

    That is the one whose parameter it uses. A node without one, such as a ReLU's, goes to the first module
    after the last parameter whose class or code mentions the node's operation.
    """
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
    """Yield the modules that can run after `start` and before the next parameter is used, nearest first."""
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


@dataclass(frozen=True)
class FailedBackward:
    """The backward pass that an error came out of."""

    error: BaseException
    message: str
    roots: tuple[torch.Tensor, ...]
    retains_graph: bool
    inner_frames: Sequence[Frame]
    """The frames of Python code that the engine called: custom functions, hooks, recomputation."""
    variables: Variables

    @classmethod
    def of(
        cls, error: BaseException, frames: Sequence[Frame], variables: Variables
    ) -> "FailedBackward | None":
        for index in reversed(range(len(frames))):
            if started := backward_in(frames[index].live):
                roots, retains_graph = started
                tensors = tuple(root for root in roots if is_tensor(root))
                return cls(
                    error, plain_message(error), tensors, retains_graph, frames[index + 1 :], variables
                )
        return None

    @cached_property
    def nodes(self) -> list[Node]:
        """The graph's nodes, in the order in which the engine runs them."""
        return sorted(walk(map(node_of, self.roots)), key=age_of, reverse=True)

    @cached_property
    def overwritten(self) -> tuple[Node, SavedValue] | None:
        """The node and its saved tensor that was changed in place, if that is the error."""
        if OVERWRITTEN not in self.message:
            return None
        pairs = ((node, saved) for node in self.nodes for saved in saved_values(node))
        return next(((node, saved) for node, saved in pairs if OVERWRITTEN in (saved.problem or "")), None)

    @cached_property
    def node(self) -> Node | None:
        """The node that failed, where the graph shows it."""
        if self.overwritten:
            return self.overwritten[0]
        for frame in self.inner_frames:
            if frame.library == "torch" and is_a(frame.receiver, torch.autograd.function.BackwardCFunction):
                return frame.receiver  # type: ignore[return-value]
        is_in_hook = any(frame.library != "torch" for frame in self.inner_frames)
        is_recomputing = any(checkpointed_function(frame.live) for frame in self.inner_frames)
        if is_in_hook or is_recomputing or FREED in self.message or is_sticky(self.error):
            return None
        candidates = self.nodes
        if named := _NAMED_NODE.search(self.message):
            candidates = [node for node in self.nodes if node_name(node) == named[1]]
            if len(candidates) == 1:
                return candidates[0]
        # The engine frees what each node saved once the node has run, so the first one intact has failed.
        return None if self.retains_graph else next(filter(_is_intact, candidates), None)

    @cached_property
    def is_in_loss(self) -> bool:
        """Whether memory ran out before backward reached the model, so that no layer is to blame."""
        is_memory = out_of_memory(self.error) is not None
        return is_memory and self.node is not None and comes_before_any_layer(self.node, self.nodes)

    @cached_property
    def nearby(self) -> Layer | None:
        """The module nearest to the node that failed, or the one whose backward hook failed."""
        if self.is_in_loss:
            return None
        if self.node is not None:
            return nearest_module(self.node, self.variables)
        for frame in reversed(self.inner_frames):
            if frame.runs("torch.utils.hooks") and is_a(frame.locals.get("self"), BackwardHook):
                return self.variables.layer_of(attribute(frame.locals["self"], "module"))
        return None

    @cached_property
    def location(self) -> Location | None:
        """Where forward made the node that failed: exact under a tracer, and otherwise the nearest module."""
        is_in_hook = any(frame.runs("torch.utils.hooks") for frame in self.inner_frames)
        trace = TraceResult.of(self.error)
        if trace and trace.failed and not is_in_hook:
            return trace.failed
        if self.node is not None:
            return Location.near(self.nearby, node_name(self.node))
        return Location.near(self.nearby, "a backward hook") if self.nearby else None


def _is_intact(node: Node) -> bool:
    return any(saved.problem is None for saved in saved_values(node))

"""Locating an error in backward from the graph alone, with no hooks and no second run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.autograd.graph import Node
from torch.utils.hooks import BackwardHook

from torchdebug._introspect.frames import Frame
from torchdebug._introspect.layer_names import Layer
from torchdebug._introspect.peek import attribute, is_a
from torchdebug._torch_private.frames import backward_in, checkpointed_function
from torchdebug._torch_private.graph import SavedValue, saved_values, walk
from torchdebug._util.describe import is_tensor
from torchdebug._util.oom import is_sticky, out_of_memory
from torchdebug._util.text import plain_message
from torchdebug.errors.losses import comes_before_any_layer
from torchdebug.errors.nodes import age_of, nearest_module, node_name, node_of
from torchdebug.errors.trace_result import Location, TraceResult
from torchdebug.errors.variables import Variables

OVERWRITTEN = "modified by an inplace operation"
FREED = "backward through the graph a second time"

_NAMED_NODE = re.compile(r"Function '?(\w+)'? returned")


@dataclass(frozen=True)
class FailedBackward:
    """The backward pass that an error came out of."""

    error: BaseException
    roots: tuple[torch.Tensor, ...]
    retains_graph: bool
    inner_frames: Sequence[Frame]
    """Those of Python code that the engine called: custom functions, hooks, recomputation."""
    variables: Variables

    @classmethod
    def of(
        cls, error: BaseException, frames: Sequence[Frame], variables: Variables
    ) -> "FailedBackward | None":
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
    def is_in_loss(self) -> bool:
        """Whether memory ran out before backward reached the model, so that no layer is to blame."""
        is_memory = out_of_memory(self.error) is not None
        return is_memory and self.node is not None and comes_before_any_layer(self.node, self.nodes)

    @cached_property
    def nearby(self) -> Layer | None:
        if self.is_in_loss:
            return None
        if self.node is not None:
            return nearest_module(self.node, self.variables)
        callers = (frame.locals.get("self") for frame in self.inner_frames if frame.runs("torch.utils.hooks"))
        hooked = [attribute(caller, "module") for caller in callers if is_a(caller, BackwardHook)]
        return self.variables.layer_of(hooked[-1]) if hooked else None

    @cached_property
    def location(self) -> Location | None:
        """Exact under a tracer, and otherwise the nearest module."""
        is_in_hook = any(frame.runs("torch.utils.hooks") for frame in self.inner_frames)
        if (trace := TraceResult.of(self.error)) and trace.failed and not is_in_hook:
            return trace.failed
        if self.node is None:
            return Location.near(self.nearby, "a backward hook") if self.nearby else None
        return Location.near(self.nearby, node_name(self.node))

    @cached_property
    def _message(self) -> str:
        return plain_message(self.error)


def _is_intact(node: Node) -> bool:
    return any(saved.problem is None for saved in saved_values(node))

"""What torch.compile's frames know about the module whose operation failed."""

import linecache
import re
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType

import torch
from torch import fx, nn

from torchdebug._torch_private import goes_without, private_module
from torchdebug._torch_private.module_calls import children_of
from torchdebug._torch_private.module_names import COMPILER
from torchdebug._util.describe import is_tensor

_TRACING = "Reading torch.compile's frames"
_INSTEAD = "An error in compiled code is placed at the compiled module."

private_module(COMPILER, _TRACING)


def is_graph(module: object) -> bool:
    return issubclass(type(module), fx.GraphModule)


@dataclass(frozen=True)
class TracedCall:
    """The innermost module call around an operation that torch.compile traced."""

    path: str
    """The module's path, from the module at which the compiled code started."""
    kind: type
    operands: tuple[torch.Tensor, ...]
    """The operation's tensor arguments, which are known only while it is being traced."""


def traced_call(frames: Sequence[tuple[FrameType, int]]) -> TracedCall | None:
    """Find the innermost traced module call in a traceback, given as frames with their line numbers."""
    found = None
    for frame, line in frames:
        node = _node(frame, line)
        if node is not None and node.meta.get("nn_module_stack"):
            source, kind = list(node.meta["nn_module_stack"].values())[-1]
            arguments = frame.f_locals.get("args")
            if not isinstance(arguments, tuple | list):
                arguments = found.operands if found else ()
            found = TracedCall(_path(source), kind, tuple(filter(is_tensor, arguments)))
    return None if goes_without(_TRACING, _INSTEAD) else found


def uncompiled(module: nn.Module) -> tuple[str, nn.Module]:
    """The path and the module that `torch.compile` wrapped in `module`; else `module` itself."""
    inner = children_of(module).get("_orig_mod")
    return ("", module) if inner is None else ("_orig_mod", inner)


def _node(frame: FrameType, line: int) -> fx.Node | None:
    if frame.f_code.co_filename.startswith("<eval_with_key>."):
        graph = frame.f_locals.get("self")
        name = re.match(r"\s*(\w*)", linecache.getline(frame.f_code.co_filename, line))
        if name is None or not isinstance(graph, fx.GraphModule):
            return None
        return next((node for node in graph.graph.nodes if node.name == name[1]), None)
    if not str(frame.f_globals.get("__name__")).startswith(("torch._dynamo.utils", "torch.fx.interpreter")):
        return None
    node = frame.f_locals.get("node")
    return node if isinstance(node, fx.Node) else None


def _path(source: str) -> str:
    """`L['self']._modules['stages']._modules['1'].fc` is `stages.1.fc`."""
    return ".".join(step for step in re.findall(r"\w+", source)[2:] if step != "_modules")

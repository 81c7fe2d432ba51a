"""What torch.compile's frames know about the module whose operation failed."""

import linecache
import re
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import fx


def is_graph(module: object) -> bool:
    return issubclass(type(module), fx.GraphModule)


def compiled_call(frames: Sequence[tuple[FrameType, int]]) -> tuple[list[str], list[Any]]:
    """The paths of the traced module calls around the failing operation, and its arguments if known.

    `frames` come with their lines. Paths start at the module whose `forward` was compiled.
    """
    paths: list[str] = []
    arguments: list[Any] = []
    for frame, line in frames:
        if (node := _node(frame, line)) is not None:
            sources = [source for source, _ in node.meta.get("nn_module_stack", {}).values()]
            paths = [_path(source) for source in sources if source.startswith("L['self']")]
            found = frame.f_locals.get("args")
            arguments = list(found) if isinstance(found, tuple | list) else arguments
    return [path for path in paths if path], [each for each in arguments if isinstance(each, torch.Tensor)]


def _node(frame: FrameType, line: int) -> fx.Node | None:
    if frame.f_code.co_filename.startswith("<eval_with_key>"):
        graph = frame.f_locals.get("self")
        name = re.match(r"\s*(\w*)", linecache.getline(frame.f_code.co_filename, line))
        nodes = graph.graph.nodes if isinstance(graph, fx.GraphModule) and name else ()
        return next((node for node in nodes if name and node.name == name[1]), None)
    is_tracing = str(frame.f_globals.get("__name__")).startswith(
        ("torch._dynamo.utils", "torch.fx.interpreter")
    )
    node = frame.f_locals.get("node") if is_tracing else None
    return node if isinstance(node, fx.Node) else None


def _path(source: str) -> str:
    """`L['self']._modules['stages']._modules['1'].fc` is `stages.1.fc`."""
    return ".".join(step for step in re.findall(r"\w+", source)[2:] if step != "_modules")

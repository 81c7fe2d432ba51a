"""Autograd's engine: the order of its nodes, the frames that it leaves, and seeing it start."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

import torch
from torch.autograd.graph import Node

from torchdebug._torch_private import private

TRACING = "Tracing"

_next_sequence_number = private("torch.autograd:_get_sequence_nr", TRACING)
_current_graph_task = private("torch._C:_current_graph_task_id", TRACING)
private("torch.autograd:_engine_run_backward", TRACING)


def sequence_number(node: Node) -> int:
    """Counts the nodes as forward makes them; backward takes the highest first. -1 for a leaf's node."""
    number: int = node._sequence_nr()
    return -1 if number > sys.maxsize else number


def newest_sequence_number() -> int:
    """Inside a dispatch mode, that of the node of the operation under way, if it has one."""
    number: int = _next_sequence_number()
    return number - 1


def is_in_backward() -> bool:
    return bool(_current_graph_task() != -1)


@contextmanager
def around_backward(wrap: Callable[[Sequence[Any]], AbstractContextManager[object]]) -> Iterator[None]:
    """Run every backward of the block inside `wrap(roots)`."""
    autograd: Any = torch.autograd
    original = autograd._engine_run_backward

    def run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        with wrap(roots):
            return original(roots, *args, **kwargs)

    autograd._engine_run_backward = run_backward
    try:
        yield
    finally:
        autograd._engine_run_backward = original


def backward_in(frame: FrameType) -> tuple[Sequence[Any], bool] | None:
    """If `frame` started the engine: the roots, and whether the graph was to be kept."""
    if (
        frame.f_code.co_name != "_engine_run_backward"
        or frame.f_globals.get("__name__") != "torch.autograd.graph"
    ):
        return None
    _, retains, *_ = (*frame.f_locals.get("args", ()), True, True)
    return frame.f_locals.get("t_outputs", ()), bool(retains)


def checkpointed_function(frame: FrameType) -> object:
    """If `frame` is where torch.utils.checkpoint computes something again: what it calls to do so."""
    if frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        return None
    recompute = getattr(frame.f_locals.get("frame"), "recompute_fn", None)
    if recompute is None:
        return None
    cells = dict(zip(recompute.__code__.co_freevars, recompute.__closure__ or (), strict=True))
    return cells["fn"].cell_contents if "fn" in cells else None


def written_by(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a dispatched operation overwrites."""
    schema = getattr(operation, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]

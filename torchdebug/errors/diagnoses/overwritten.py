"""A tensor that backward needs was overwritten in place."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import torch

from torchdebug._introspect.layer_names import Layer
from torchdebug._introspect.module_paths import (
    class_name,
    forward_definition,
    join_path,
    module_at,
    modules_along,
)
from torchdebug._introspect.peek import attribute, is_a
from torchdebug._introspect.source import called_name, quoted, statements_of
from torchdebug._torch_private.module_calls import children_of, tensors_of
from torchdebug._util.text import listed
from torchdebug.errors.backward import OVERWRITTEN, FailedBackward
from torchdebug.errors.diagnoses.freed_graph import carrier
from torchdebug.errors.failure import Failure, shape_of
from torchdebug.errors.operands import shares_memory

_SHAPE = re.compile(r"operation: \[\S+ (\[[\d, ]*\])\]")
_FIX = "Write to a new tensor there (`a = a + b`, not `a += b`), or clone it first."


def diagnose(failure: Failure) -> Iterator[str]:
    backward = failure.backward
    if OVERWRITTEN not in failure.message or backward is None or (location := backward.location) is None:
        return
    shape = _SHAPE.search(failure.message)
    parameter = _parameter(failure, backward)
    what = parameter or (f"A tensor of shape {shape[1]}" if shape else "A tensor")
    where = failure.where(location)
    if where and not location.filename:  # The module is only inferred from the graph.
        where = f"in or near {where.removeprefix('in ')}"
    saver = f"{location.operation} {where}".rstrip()
    yield f"{what} was saved for backward by {saver}, then overwritten."
    writer = failure.trace.writer if failure.trace else None
    if parameter and backward.retains_graph and (carried := carrier(failure, backward, OVERWRITTEN)):
        yield f"{carried} retain_graph=True is then not needed."
    elif parameter:
        usual = "An optimizer's step() does that, as does a write under no_grad"
        culprit = f"It was changed {failure.where(writer)}" if writer else usual
        yield f"{culprit}: call every backward() that uses it first, or run forward again after."
    elif writer:
        yield f"The write was {failure.where(writer)}. {_FIX}"
    else:
        writes = _writes_near(backward.nearby) if backward.nearby else []
        suspects = f"In-place writes near it: {listed(writes, 3)}. " if writes else ""
        yield f"{suspects}`{failure.host.trace}` gives the line that overwrote it."


def _parameter(failure: Failure, backward: FailedBackward) -> str | None:
    """The name of the parameter that was overwritten, if it was one."""
    if backward.overwritten is None or backward.nearby is None:
        return None
    held = backward.overwritten[1].held
    module = module_at(backward.nearby.model, backward.nearby.path)
    assert module is not None
    for tensor in tensors_of(module).values():
        # Torch 2.8 does not hand out an overwritten tensor, but its message describes a transposed weight.
        transposed = f"{shape_of(tensor)[::-1]}], which is output 0 of AsStrided"
        is_it = shares_memory(tensor, held[0]) if held else transposed in failure.message
        if is_it and is_a(tensor, torch.nn.Parameter) and len(held) <= 1:
            return failure.variables.parameter_name(tensor)
    return None


def _writes_near(nearby: Layer) -> list[str]:
    """Return the in-place writes of the nearest module that has any, going outwards from `nearby`."""
    inner = None
    for path, module in reversed([("", nearby.model), *modules_along(nearby.model, nearby.path)]):
        writes = []
        if definition := forward_definition(module):
            for statement in filter(_is_write, statements_of(definition)):
                writes.append(f"{quoted(statement)} ({replace(nearby, path=path)}, line {statement.lineno})")
        children = list(children_of(module).items())
        if is_a(module, torch.nn.Sequential):  # Only the next module is handed the tensor.
            children = [following for (_, child), following in pairwise(children) if child is inner][:1]
        for name, child in children:
            if attribute(child, "inplace") is True:
                layer = replace(nearby, path=join_path(path, name))
                writes.append(f"{layer} ({class_name(child)}, inplace=True)")
        if writes:
            return writes
        inner = module
    return []


def _is_write(statement: ast.stmt) -> bool:
    if hasattr(statement, "body"):
        return False
    return isinstance(statement, ast.AugAssign) or any(
        (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
        or (isinstance(node, ast.keyword) and node.arg in ("inplace", "out"))
        or bool(re.fullmatch(r"(?!requires_grad)[a-z]\w*_", called_name(node) or ""))
        for node in ast.walk(statement)
    )

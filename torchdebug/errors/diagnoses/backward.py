"""Diagnoses for errors raised in backward: a freed graph, an overwritten tensor or a checkpoint."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice, pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import Node

from torchdebug._introspect.layer_names import Layer
from torchdebug._introspect.module_paths import (
    class_name,
    forward_code,
    forward_definition,
    join_path,
    module_at,
    modules_along,
    modules_in,
)
from torchdebug._introspect.peek import attribute, is_a
from torchdebug._introspect.source import (
    called_name,
    definition_of,
    expressions_of,
    quoted,
    statements_of,
    targets_of,
)
from torchdebug._torch_private.frames import checkpointed_function
from torchdebug._torch_private.graph import saved_values, walk
from torchdebug._torch_private.module_calls import children_of, is_module, tensors_of
from torchdebug._util.text import listed
from torchdebug.errors.failure import Failure, shape_of
from torchdebug.errors.graph import FREED, OVERWRITTEN, FailedBackward, age_of, nearest_module, node_of
from torchdebug.errors.trace_result import Location
from torchdebug.errors.variables import shares_memory, tensors_among, values_in

_RETAIN = "or pass retain_graph=True to the first"
_CARRIED = (
    "carries the graph of the previous turn of the loop into this one. "
    "Detach it, or start it afresh, in each turn."
)
_OUTLIVES = (
    "outlives a turn of the loop, and keeps a graph that the first backward() freed. "
    "Compute it anew in each turn, or detach it."
)
_OVERWRITTEN_SHAPE = re.compile(r"operation: \[\S+ (\[[\d, ]*\])\]")
_UNSAVED_GENERATORS = ("random.", "np.random.", "numpy.random.")
_MOST_MODULES = 200
_FIX = "Write to a new tensor there (`a = a + b`, not `a += b`), or clone it first."


class _Cause(NamedTuple):
    sentence: str
    layer: Layer | None = None
    is_carried: bool = False
    """Whether each step hands its graph on to the next."""


def freed_graph(failure: Failure) -> Iterator[str | Location]:
    """For a graph that an earlier backward has freed, find what carried it over to this one."""
    if FREED not in failure.message or (backward := failure.backward) is None:
        return
    graph = set(backward.nodes)
    yield from failed_operation(failure)
    causes = chain(
        _shared_with_another_loss(failure, backward, graph),
        _kept_by_a_module(failure, graph, FREED),
        _kept_by_the_loop(failure, graph, FREED),
    )
    if cause := next(causes, None):
        yield cause.sentence
        if cause.layer and not backward.location:
            yield Location.near(cause.layer)
    elif not backward.location:
        yield (
            "Part of this graph was used by an earlier backward(), perhaps when a cell ran before. "
            f"`{failure.host.trace}` says which part."
        )


def _carrier(failure: Failure, backward: FailedBackward, problem: str) -> str | None:
    """Say what brings a node that fails with `problem` from one step into the next, if something does."""
    graph = set(backward.nodes)
    causes = chain(_kept_by_a_module(failure, graph, problem), _kept_by_the_loop(failure, graph, problem))
    return next((cause.sentence for cause in causes if cause.is_carried), None)


def _shared_with_another_loss(
    failure: Failure, backward: FailedBackward, graph: set[Node]
) -> Iterator[_Cause]:
    """Blame a `backward()` above the failing line, on this loss or on one that shares its graph."""
    place = failure.place
    if place.statement is None:
        return
    above = [each for each in statements_of(place.scope) if each.lineno < place.statement.lineno]
    for statement in reversed(above):
        call = statement.value if isinstance(statement, ast.Expr) else None
        if not (called_name(call) == "backward" and isinstance(call, ast.Call)):
            continue
        if any(keyword.arg in ("retain_graph", "create_graph") for keyword in call.keywords):
            continue
        for loss in tensors_among(values_in([call.func], failure.scope)).values():
            earlier = f"{quoted(call)} (line {call.lineno})"
            if any(loss is root for root in backward.roots):
                if not _is_rebound(call, above):
                    yield _Cause(f"{earlier} has already freed this graph. Call backward() once, {_RETAIN}.")
            elif shared := {node for node in walk([node_of(loss)]) if node in graph and _saves(node)}:
                part, layer = _shared_part(failure, loss, graph, shared)
                advice = f"Detach it for the loss that should not train it, add the losses up, {_RETAIN}."
                cause = f"Both losses depend on {part}, whose graph {earlier} has freed."
                yield _Cause(f"{cause} {advice}", layer)


def _shared_part(
    failure: Failure, loss: torch.Tensor, graph: set[Node], shared: set[Node]
) -> tuple[str, Layer | None]:
    """Name the newest variable that is in both graphs and depends on a node in `shared`, and its layer."""
    in_both = graph.intersection(walk([node_of(loss)]))
    candidates = []
    for name, tensor in failure.variables.tensors:
        node = node_of(tensor)
        if node and node in in_both and not shared.isdisjoint(walk([node])):
            candidates.append((age_of(node), name, tensor))
    if not candidates:
        return "one part", None
    _, name, tensor = max(candidates, key=lambda each: each[0])
    return _labelled(failure, name, tensor)


def _kept_by_a_module(failure: Failure, graph: set[Node], problem: str) -> Iterator[_Cause]:
    """Blame a module's attribute that `forward` only reads, or that it carries from call to call."""
    for layer, module, name, tensor in failure.variables.attributes():
        if not _reaches(tensor, graph, problem) or (definition := forward_definition(module)) is None:
            continue
        written = f"self.{name}"
        attributes = (node for node in ast.walk(definition) if isinstance(node, ast.Attribute))
        uses = [node for node in attributes if ast.unparse(node) == written]
        if uses and all(isinstance(use.ctx, ast.Load) for use in uses):
            fault = "was computed before this forward, and an earlier backward has freed its graph"
            yield _Cause(f"{layer.name}.{name} {fault}. Compute it inside forward, or detach it.", layer)
        elif _is_carried(written, definition) and written in _feeding(definition):
            fault = "carries the graph of the previous step into this one"
            sentence = f"{layer.name}.{name} {fault}. Detach it between steps, with `.detach()`."
            yield _Cause(sentence, layer, is_carried=True)


def _kept_by_the_loop(failure: Failure, graph: set[Node], problem: str) -> Iterator[_Cause]:
    """Blame a variable that the loop only reads, or that it carries from turn to turn."""
    for frame, place in failure.places():
        for loop in reversed(place.loops):
            statements = list(statements_of(loop))
            read = values_in([each for part in statements for each in expressions_of(part)], frame.locals)
            bound = {target for statement in (loop, *statements) for target in targets_of(statement)}
            read |= {name: frame.locals.get(name) for name in bound}
            feeding = _feeding(loop, place.statement)
            for name, value in read.items():
                if name.partition("[")[0] not in feeding:
                    continue
                tensors = tensors_among({name: value}).values()
                tensor = next((each for each in tensors if _reaches(each, graph, problem)), None)
                if tensor is not None and (name not in bound or _is_carried(name, loop)):
                    label, layer = _labelled(failure, name, tensor)
                    fault = _CARRIED if name in bound else _OUTLIVES
                    yield _Cause(f"{label} {fault}", layer, is_carried=name in bound)


def _is_carried(name: str, block: ast.AST) -> bool:
    """Return whether `block` reads `name` before it binds it, and so gets the previous turn's value."""
    for statement in statements_of(block):
        nodes = [node for expression in expressions_of(statement) for node in ast.walk(expression)]
        reads = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load)]
        is_bound = name in targets_of(statement)
        is_read = any(ast.unparse(node) == name for node in reads)
        if is_bound and is_read and any(called_name(node) == "detach" for node in nodes):
            return False
        if is_read or is_bound:
            return is_read or isinstance(statement, ast.AugAssign)
    return False


def _feeding(block: ast.AST, end: ast.stmt | None = None) -> set[str]:
    """Return the names and attributes whose values reach the statement `end`, or else a `return`."""
    names: set[str] = set()
    for statement in reversed(list(statements_of(block))):
        nodes = [node for expression in expressions_of(statement) for node in ast.walk(expression)]
        used = {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
        is_end = statement is end if end else isinstance(statement, ast.Return)
        # A bare call, such as `losses.append(loss)`, may change whatever it names.
        if is_end or names & (used if isinstance(statement, ast.Expr) else set(targets_of(statement))):
            names |= used
    return names


def _is_rebound(call: ast.Call, above: list[ast.stmt]) -> bool:
    """Whether the loss that `call` was made on has been replaced since."""
    names = {node.id for node in ast.walk(call.func) if isinstance(node, ast.Name)}
    return any(names & set(targets_of(each)) for each in above if each.lineno > call.lineno)


def _reaches(tensor: torch.Tensor, graph: set[Node], problem: str) -> bool:
    """Return whether `tensor` depends on a node of `graph` whose saved tensors fail with `problem`."""
    nodes = (node for node in walk([node_of(tensor)]) if node in graph)
    return any(problem in (saved.problem or "") for node in nodes for saved in saved_values(node))


def _saves(node: Node) -> bool:
    return any(True for _ in saved_values(node))


def _labelled(failure: Failure, name: str, tensor: torch.Tensor) -> tuple[str, Layer | None]:
    """Return words such as `` `fake` (from generator.1)``, and that layer. A scalar loss belongs to none."""
    node = node_of(tensor)
    layer = nearest_module(node, failure.variables) if node and shape_of(tensor) else None
    return f"`{name}` (from {layer})" if layer and layer.path else f"`{name}`", layer


def overwritten(failure: Failure) -> Iterator[str]:
    """Explain a tensor that backward needs and that was overwritten in place."""
    backward = failure.backward
    if OVERWRITTEN not in failure.message or backward is None or backward.location is None:
        return
    location = backward.location
    shape = _OVERWRITTEN_SHAPE.search(failure.message)
    parameter = _parameter(failure, backward)
    what = parameter or (f"A tensor of shape {shape[1]}" if shape else "A tensor")
    where = failure.where(location)
    if where and not location.filename:  # The module is only inferred from the graph.
        where = f"in or near {where.removeprefix('in ')}"
    saver = f"{location.operation} {where}".rstrip()
    yield f"{what} was saved for backward by {saver}, then overwritten."
    writer = failure.trace.writer if failure.trace else None
    if parameter and backward.retains_graph and (carried := _carrier(failure, backward, OVERWRITTEN)):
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
    """Return the name of the parameter that was overwritten, if it was one."""
    if backward.overwritten is None or backward.nearby is None:
        return None
    _, saved = backward.overwritten
    held = saved.held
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
    """Return whether the statement writes in place: `a += b`, `a[i] = b`, `out=`, `inplace=` or `add_()`."""
    if hasattr(statement, "body"):  # The statements inside an `if` or a loop are judged by themselves.
        return False
    return isinstance(statement, ast.AugAssign) or any(
        (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
        or (isinstance(node, ast.keyword) and node.arg in ("inplace", "out"))
        or bool(re.fullmatch(r"(?!requires_grad)[a-z]\w*_", called_name(node) or ""))
        for node in ast.walk(statement)
    )


def checkpoint_mismatch(failure: Failure) -> Iterator[str | Location]:
    """Explain a function under `torch.utils.checkpoint` that did something else when it was run again."""
    if type(failure.error).__name__ != "CheckpointError":
        return
    functions = (checkpointed_function(frame.live) for frame in failure.frames)
    function: Any = next((each for each in functions if each is not None), None)
    while type(function) is partial:
        function = function.func
    module = function.__self__ if type(function) is MethodType else function
    code = function.__code__ if type(function) in (FunctionType, MethodType) else None
    name = f"`{code.co_name}`" if code else "function"
    if layer := failure.variables.layer_of(module):
        yield Location.near(layer)
        name = f"module {layer}"
    yield (
        f"The checkpointed {name} did something else when backward ran it again. "
        "It must take the same branches and make the same shapes both times."
    )
    suspects = list(_unrepeatable(code, layer))
    if is_module(module):
        for _, part in islice(modules_in(module), _MOST_MODULES):
            suspects += _unrepeatable(forward_code(part), failure.variables.layer_of(part))
    if suspects:
        yield f"What can differ between the two runs: {listed(list(dict.fromkeys(suspects)))}."
    else:
        yield "Look for state that it changes, and for random numbers that are not torch's."


def _unrepeatable(code: CodeType | None, layer: Layer | None) -> Iterator[str]:
    """Yield the state that `code` both reads and changes, and its random numbers that are not torch's."""
    definition = definition_of(code) if code else None
    if definition is None:
        return
    where = f" in {layer}" if layer else ""
    nodes = list(ast.walk(definition))
    read = {ast.unparse(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load)}
    for statement in statements_of(definition):
        for target in targets_of(statement):
            if target.startswith("self.") and (target in read or isinstance(statement, ast.AugAssign)):
                yield f"`{target}`{where} (changed by each call)"
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith(_UNSAVED_GENERATORS):
            yield f"{quoted(node.func)}{where} (only torch's generators are replayed)"


def failed_operation(failure: Failure) -> Iterator[str]:
    """Say which operation's backward failed. For an error with no other diagnosis, that is all."""
    location = failure.backward.location if failure.backward else None
    if location is None:
        return
    if location.filename:
        yield f"Backward failed in {location.operation}, which forward made {failure.where(location)}."
    else:
        nearest = f", in or near {location.layer}" if location.path else ""
        yield (
            f"Backward failed in {location.operation}{nearest}. "
            f"`{failure.host.trace}` gives the exact module and line."
        )

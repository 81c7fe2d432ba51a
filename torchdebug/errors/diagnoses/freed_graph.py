"""Backward through a graph that an earlier backward has freed: what carries it over?"""

import ast
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch.autograd.graph import Node

from torchdebug._introspect.layer_names import Layer
from torchdebug._introspect.module_paths import forward_definition
from torchdebug._introspect.source import (
    called_name,
    expressions_of,
    quoted,
    statements_of,
    targets_of,
)
from torchdebug._torch_private.graph import saved_values, walk
from torchdebug.errors.backward import FREED, FailedBackward
from torchdebug.errors.diagnoses import in_backward
from torchdebug.errors.failure import Failure, shape_of
from torchdebug.errors.nodes import age_of, nearest_module, node_of
from torchdebug.errors.operands import values_in
from torchdebug.errors.trace_result import Location
from torchdebug.errors.variables import tensors_among

_RETAIN = "or pass retain_graph=True to the first"
_CARRIED = (
    "carries the graph of the previous turn of the loop into this one. "
    "Detach it, or start it afresh, in each turn."
)
_OUTLIVES = (
    "outlives a turn of the loop, and keeps a graph that the first backward() freed. "
    "Compute it anew in each turn, or detach it."
)


class _Cause(NamedTuple):
    sentence: str
    home: Layer | None = None
    is_carried: bool = False
    """Whether each step hands its graph on to the next."""


def diagnose(failure: Failure) -> Iterator[str | Location]:
    if FREED not in failure.message or (backward := failure.backward) is None:
        return
    graph = set(backward.nodes)
    yield from in_backward.diagnose(failure)
    causes = chain(
        _shared_with_another_loss(failure, backward, graph),
        _kept_by_a_module(failure, graph, FREED),
        _kept_by_the_loop(failure, graph, FREED),
    )
    if cause := next(causes, None):
        yield cause.sentence
        if cause.home and not backward.location:
            yield Location.near(cause.home)
    elif not backward.location:
        yield (
            "Part of this graph was used by an earlier backward(), perhaps when a cell ran before. "
            f"`{failure.host.trace}` says which part."
        )


def carrier(failure: Failure, backward: FailedBackward, problem: str) -> str | None:
    """A sentence on what brings a node with `problem` from one step into the next, if something does."""
    graph = set(backward.nodes)
    causes = chain(_kept_by_a_module(failure, graph, problem), _kept_by_the_loop(failure, graph, problem))
    return next((cause.sentence for cause in causes if cause.is_carried), None)


def _shared_with_another_loss(
    failure: Failure, backward: FailedBackward, graph: set[Node]
) -> Iterator[_Cause]:
    place = failure.place
    if place.scope is None or place.statement is None:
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
                named = [pair for pair in failure.variables.tensors if _leads_to(pair[1], graph, shared)]
                behind_loss = set(walk([node_of(loss)]))
                named = [pair for pair in named if node_of(pair[1]) in behind_loss]
                name, tensor = max(named, key=_age) if named else ("", None)
                home = None if tensor is None else _maker(failure, tensor)
                sentence = (
                    f"Both losses depend on {_labelled(name, home) if name else 'one part'}, whose graph "
                    f"{earlier} has freed. Detach it for the loss that should not train it, add the losses "
                    f"up, {_RETAIN}."
                )
                yield _Cause(sentence, home)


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
    for frame, place in failure.places_outside_torch():
        for loop in reversed(place.loops):
            statements = list(statements_of(loop))
            read = values_in([each for part in statements for each in expressions_of(part)], frame.locals)
            bound = {target for statement in (loop, *statements) for target in targets_of(statement)}
            read |= {name: frame.locals.get(name) for name in bound}
            feeding = _feeding(loop, place.statement)
            for name, value in read.items():
                if name.partition("[")[0] not in feeding:
                    continue
                tensors = [
                    each for each in tensors_among({name: value}).values() if _reaches(each, graph, problem)
                ]
                if tensors and (name not in bound or _is_carried(name, loop)):
                    home = _maker(failure, tensors[0])
                    sentence = f"{_labelled(name, home)} {_CARRIED if name in bound else _OUTLIVES}"
                    yield _Cause(sentence, home, is_carried=name in bound)


def _is_carried(name: str, block: ast.AST) -> bool:
    """Whether `block` reads `name` before it binds it, so that it gets the value of the time before."""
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
    """The names and attributes whose values reach the statement `end`, or else what `block` returns."""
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
    node = node_of(tensor)
    return any(
        each in graph and problem in (saved.problem or "")
        for each in walk([node])
        for saved in saved_values(each)
    )


def _leads_to(tensor: torch.Tensor, graph: set[Node], shared: set[Node]) -> bool:
    return node_of(tensor) in graph and any(node in shared for node in walk([node_of(tensor)]))


def _saves(node: Node) -> bool:
    return any(True for _ in saved_values(node))


def _age(pair: tuple[str, torch.Tensor]) -> int:
    node = node_of(pair[1])
    return age_of(node) if node else -1


def _maker(failure: Failure, tensor: torch.Tensor) -> Layer | None:
    """None for a loss, which belongs to no one module."""
    node = node_of(tensor)
    return nearest_module(node, failure.variables) if node and shape_of(tensor) else None


def _labelled(name: str, home: Layer | None) -> str:
    return f"`{name}`" + (f" (from {home})" if home and home.path else "")

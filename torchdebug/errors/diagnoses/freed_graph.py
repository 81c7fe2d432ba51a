"""Backward through a graph that an earlier backward has freed: what carries it over?"""

import ast
from collections.abc import Iterator

import torch
from torch.autograd.graph import Node

from torchdebug._torch_private.backward_frames import sequence_number
from torchdebug._torch_private.graph import saved_values, walk
from torchdebug.errors.backward import FREED, Backward, last_with_parameters, node_of
from torchdebug.errors.diagnoses import in_backward
from torchdebug.errors.failure import Failure
from torchdebug.errors.operands import tensors_among, values_in
from torchdebug.errors.routes import forward_code
from torchdebug.errors.source import (
    called_name,
    definition_of,
    expressions_of,
    quoted,
    statements_of,
    targets_of,
)

_RETAIN = "or pass retain_graph=True to the first"


def diagnose(failure: Failure) -> Iterator[str]:
    if FREED not in failure.message or (backward := failure.backward) is None:
        return
    graph = set(backward.nodes)
    if backward.location:
        yield from in_backward.diagnose(failure)
    causes = (
        _shared_with_another_loss(failure, backward, graph),
        _kept_by_a_module(failure, graph),
        _kept_by_the_loop(failure, graph),
    )
    if cause := next((cause for found in causes for cause in found), None):
        yield cause
    elif not backward.location:
        yield (
            "Part of this graph was used by an earlier backward(), perhaps when a cell ran before. "
            f"`{failure.host.trace}` says which part."
        )


def _shared_with_another_loss(failure: Failure, backward: Backward, graph: set[Node]) -> Iterator[str]:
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
                    yield f"{earlier} has already freed this graph. Call backward() once, {_RETAIN}."
            elif shared := {node for node in walk([node_of(loss)]) if node in graph and _saves(node)}:
                named = [pair for pair in failure.variables.tensors if _leads_to(pair[1], graph, shared)]
                named = [pair for pair in named if node_of(pair[1]) in set(walk([node_of(loss)]))]
                name = _labelled(failure, *max(named, key=_age)) if named else "part of a graph"
                yield (
                    f"Both losses depend on {name}, whose graph {earlier} has freed. "
                    f"Detach it for the loss that should not train it, add the losses up, {_RETAIN}."
                )


def _kept_by_a_module(failure: Failure, graph: set[Node]) -> Iterator[str]:
    for path, module, name, tensor in failure.variables.attributes():
        if not _has_freed_part(tensor, graph):
            continue
        code = forward_code(module)
        definition = definition_of(code) if code else None
        nodes = ast.walk(definition) if definition else ()
        uses = [
            node for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node) == f"self.{name}"
        ]
        full = f"{path}.{name}" if path else f"The model's `{name}`"
        if uses and all(isinstance(use.ctx, ast.Load) for use in uses):
            yield (
                f"{full} was computed before this forward and keeps a graph that an earlier backward has "
                "freed. Compute it inside forward, or detach it."
            )
        elif definition and _is_carried(f"self.{name}", definition):
            yield (
                f"{full} carries the graph of the previous step into this one. "
                f"Detach it between steps: `self.{name} = self.{name}.detach()`."
            )


def _kept_by_the_loop(failure: Failure, graph: set[Node]) -> Iterator[str]:
    for frame, place in failure.places_outside_torch():
        for loop in reversed(place.loops):
            statements = list(statements_of(loop))
            read = values_in([each for part in statements for each in expressions_of(part)], frame.locals)
            bound = {target for statement in (loop, *statements) for target in targets_of(statement)}
            read |= {name: frame.locals.get(name) for name in bound}
            for name, value in read.items():
                tensors = [
                    each for each in tensors_among({name: value}).values() if _has_freed_part(each, graph)
                ]
                if tensors and name not in bound:
                    yield (
                        f"{_labelled(failure, name, tensors[0])} outlives a turn of the loop, and keeps a graph "
                        "that the first backward() freed. Compute it anew in each turn, or detach it."
                    )
                elif tensors and _is_carried(name, loop):
                    yield (
                        f"{_labelled(failure, name, tensors[0])} carries the graph of the previous turn of the "
                        "loop into this one. Detach it, or start it afresh, in each turn."
                    )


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


def _is_rebound(call: ast.Call, above: list[ast.stmt]) -> bool:
    """Whether the loss that `call` was made on has been replaced since."""
    names = {node.id for node in ast.walk(call.func) if isinstance(node, ast.Name)}
    return any(names & set(targets_of(each)) for each in above if each.lineno > call.lineno)


def _has_freed_part(tensor: torch.Tensor, graph: set[Node]) -> bool:
    node = node_of(tensor)
    return node in graph and any(
        FREED in (saved.problem or "") for each in walk([node]) for saved in saved_values(each)
    )


def _leads_to(tensor: torch.Tensor, graph: set[Node], shared: set[Node]) -> bool:
    return node_of(tensor) in graph and any(node in shared for node in walk([node_of(tensor)]))


def _saves(node: Node) -> bool:
    return any(True for _ in saved_values(node))


def _age(pair: tuple[str, torch.Tensor]) -> int:
    node = node_of(pair[1])
    return sequence_number(node) if node else -1


def _labelled(failure: Failure, name: str, tensor: torch.Tensor) -> str:
    node = node_of(tensor)
    nearby = last_with_parameters(node, failure.variables) if node and tensor.dim() else None
    return f"`{name}`" + (f" (from {nearby.path})" if nearby and nearby.path else "")

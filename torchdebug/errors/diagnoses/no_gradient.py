"""Diagnoses a loss that backward cannot start from.

Such a loss has no graph, so `_Follower` reads the source backwards, to where the gradient was lost.
"""

import ast
import inspect
import linecache
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import FunctionType, MethodType
from typing import TypeAlias

import torch
from torch import nn

from torchdebug._introspect.module_paths import weights_in
from torchdebug._introspect.peek import attribute, entries, is_a, peek, scope_of
from torchdebug._introspect.source import (
    called_name,
    definition_of,
    last_binding,
    statements_of,
)
from torchdebug._torch_private.module_calls import children_of, is_module
from torchdebug._util.describe import describe_tensor, is_tensor
from torchdebug.errors.failure import Failure, shape_of
from torchdebug.errors.trace_result import Location
from torchdebug.errors.variables import Variables, operands_of

_MOST_STEPS = 2000
_DEEPEST = 60
_NO_GRAD = ("no_grad", "inference_mode")
_REASONS = {
    **dict.fromkeys(("detach", "detach_"), "`{}()` drops the graph"),
    **dict.fromkeys(("item", "tolist", "numpy"), "`{}()` gives plain numbers, which have no graph"),
    **dict.fromkeys(
        ("tensor", "Tensor", "FloatTensor"), "`torch.{}()` copies the values without their graph"
    ),
    **dict.fromkeys(("argmax", "argmin", "argsort"), "`{}` gives indices, which have no gradient"),
    **dict.fromkeys(("long", "int", "bool", "eq"), "`{}()` gives whole numbers, which have no gradient"),
}
_REENTRANT = (
    "none of the inputs of this reentrant checkpoint requires a gradient, so its output has none; "
    "pass use_reentrant=False"
)


@dataclass(frozen=True)
class Cut:
    """The place where a value lost its gradient, and why."""

    location: Location
    reason: str


Flow: TypeAlias = Cut | bool
"""True if a value's gradient would reach a parameter, False if it depends on none, or else the cut."""


@dataclass(frozen=True)
class _Context:
    """A line of a function or cell, with its variables and the flows of the function's arguments."""

    block: ast.AST | None
    filename: str
    line: int
    scope: Mapping[str, object]
    arguments: Mapping[str, Flow] = field(default_factory=dict)
    depth: int = 0


class _Follower:
    """Walks back from an expression through the source, to find out whether its value has a gradient."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._steps = 0

    def follow(self, node: ast.AST, context: _Context) -> Flow:
        self._steps += 1
        if self._steps > _MOST_STEPS or context.depth > _DEEPEST:
            return True  # Blames nothing.
        context = replace(context, depth=context.depth + 1)
        match node:
            case ast.Name(name):
                return self._name(name, context)
            case ast.Attribute(_, "shape" | "device" | "dtype"):
                return False
            case ast.Attribute(inner, "data"):
                return self._cut(self.follow(inner, context), node, context, "`.data` drops the graph")
            case ast.Attribute() if is_tensor(value := peek(node, context.scope)):
                return describe_tensor(value).requires_grad
            case ast.Compare():
                flow = _joined(self.follow(each, context) for each in operands_of(node))
                return self._cut(flow, node, context, "a comparison has no gradient")
            case ast.Call():
                return self._call(node, context)
        return _joined(self.follow(child, context) for child in ast.iter_child_nodes(node))

    def _name(self, name: str, context: _Context) -> Flow:
        """Follow a variable to the assignment that last set it."""
        binding = last_binding(context.block, name, context.line)
        value = context.scope.get(name)
        info = describe_tensor(value) if is_tensor(value) else None
        is_trained = bool(info and info.requires_grad and not info.grad_fn)
        if is_trained or not isinstance(binding, ast.Assign | ast.AugAssign):
            return context.arguments.get(name, bool(info and info.requires_grad))
        there = replace(context, line=binding.lineno)
        flow = self.follow(binding.value, there)
        if isinstance(binding, ast.AugAssign):
            flow = _joined([flow, self._name(name, there)])
        match binding:
            case ast.Assign([ast.Tuple([_, ast.Name(second)])]) if second == name:
                if called_name(binding.value) in ("max", "min", "topk", "sort"):
                    return self._cut(flow, binding, there, f"`{name}` holds indices, which have no gradient")
        around = [block for block in statements_of(context.block) if _spans(block, binding.lineno)]
        for item in (item for block in around if isinstance(block, ast.With) for item in block.items):
            if mode := _without_grad(item.context_expr, context):
                flow = self._cut(flow, binding, there, f"it runs under torch.{mode}")
        is_optional = any(isinstance(block, ast.If) and not _spans(block, context.line) for block in around)
        # If it is cut off whether or not the branch ran, there is no telling where.
        if is_optional and isinstance(flow, Cut) and isinstance(other := self._name(name, there), Cut):
            return flow if other == flow else False
        return flow

    def _call(self, node: ast.Call, context: _Context) -> Flow:
        name = called_name(node)
        called = peek(node.func, context.scope)
        if name in ("size", "numel", "len"):
            return False
        if name == "checkpoint" and node.args:
            flows = [self.follow(each, context) for each in node.args[1:]]
            flow = self._apply(peek(node.args[0], context.scope), flows, context)
            options = {keyword.arg: peek(keyword.value, context.scope) for keyword in node.keywords}
            is_cut = options.get("use_reentrant", True) is True and True not in flows
            return self._cut(flow, node, context, _REENTRANT) if is_cut else flow
        if isinstance(node.func, ast.Attribute) and type(called) is FunctionType:
            owner = peek(node.func.value, context.scope)
            called = MethodType(called, owner) if is_module(owner) else called
        if is_module(called) or type(called) in (FunctionType, MethodType):
            flow = self._apply(called, [self.follow(each, context) for each in node.args], context)
            return _joined([flow, *(self.follow(keyword.value, context) for keyword in node.keywords)])
        flow = _joined(self.follow(each, context) for each in operands_of(node))
        return self._cut(flow, node, context, _REASONS[name].format(name)) if name in _REASONS else flow

    def _apply(self, called: object, flows: list[Flow], context: _Context) -> Flow:
        """Return the flow out of a module or a function, given the flows of its arguments."""
        if is_a(called, nn.Sequential) and is_module(called):
            for child in children_of(called).values():
                flows = [self._apply(child, flows, context)]
            return _joined(flows)
        owner = called.__self__ if type(called) is MethodType else called
        function = attribute(called, "forward") if is_module(called) else called
        function = function.__func__ if type(function) is MethodType else function
        function = inspect.unwrap(function) if type(function) is FunctionType else None
        is_library = str(getattr(function, "__module__", "")).startswith(("torch.", "transformers."))
        definition = definition_of(function.__code__) if function and not is_library else None
        if function is None or definition is None:
            return _joined([*flows, is_module(owner) and _is_trainable(owner)])
        names = [argument.arg for argument in definition.args.args]
        own = {names.pop(0): owner} if is_module(owner) and names else {}
        filename = function.__code__.co_filename
        scope = ChainMap(own, function.__globals__)
        inner = _Context(definition, filename, 0, scope, dict(zip(names, flows, strict=False)), context.depth)
        returns = [each for each in statements_of(definition) if isinstance(each, ast.Return)]
        flow = _joined(self.follow(each, replace(inner, line=each.lineno)) for each in returns)
        for decorator in definition.decorator_list:
            mode = called_name(decorator) or getattr(decorator, "attr", None)
            if mode in _NO_GRAD:
                return self._cut(flow, decorator, inner, f"`{definition.name}` runs under torch.{mode}()")
        return flow

    def _cut(self, flow: Flow, node: ast.expr | ast.stmt, context: _Context, reason: str) -> Flow:
        """Return a cut at `node` if the value still had its gradient there. An earlier cut is kept."""
        if flow is not True:
            return flow
        location = Location.near(self._variables.layer_of(context.scope.get("self")))
        code = linecache.getline(context.filename, node.lineno).strip()
        return Cut(replace(location, filename=context.filename, line=node.lineno, code=code), reason)


def _spans(block: ast.stmt, line: int) -> bool:
    return block.lineno <= line <= (block.end_lineno or 0)


def _without_grad(manager: ast.expr, context: _Context) -> str | None:
    """Return the context manager's call, such as `no_grad()`, if it switches gradients off."""
    match called_name(manager), manager:
        case "set_grad_enabled", ast.Call(_, [mode]) if peek(mode, context.scope) is False:
            return "set_grad_enabled(False)"
        case name, ast.Call(_, []) if name in _NO_GRAD:
            return f"{name}()"
    return None


def _joined(flows: Iterable[Flow]) -> Flow:
    """Return the flow of a value computed from several: any gradient is enough, or else the first cut."""
    found = list(flows)
    return True in found or next((flow for flow in found if flow), False)


def _is_trainable(module: nn.Module) -> bool:
    return any(describe_tensor(tensor).requires_grad for tensor in weights_in(module))


def diagnose(failure: Failure) -> Iterator[str | Location]:
    if "implicitly created only for scalar outputs" in failure.message:
        yield from _not_a_number(failure)
    if "does not require grad and does not have a grad_fn" not in failure.message:
        return
    if not torch.is_grad_enabled():
        yield "Gradients are switched off everywhere: call torch.set_grad_enabled(True) before forward."
    elif cut := _find_cut(failure):
        yield cut.location
        yield f"The loss is cut off from the parameters {failure.where(cut.location)}: {cut.reason}."
    elif _is_all_frozen(failure):
        if failure.inside("torch.autograd", "grad"):
            yield "Nothing here requires a gradient: call requires_grad_() on the inputs before forward."
        elif _has_adapter_for_inference(failure):
            yield (
                "Every parameter is frozen, because the PEFT adapter was loaded for inference. "
                "Load it with is_trainable=True; unfreezing the whole model would train its base too."
            )
        else:
            yield (
                "Every parameter of the model is frozen: "
                "call requires_grad_(True) on those that should train."
            )


def _is_all_frozen(failure: Failure) -> bool:
    """A model may be frozen on purpose, while a tensor outside it is trained."""
    parameters = list(failure.variables.parameters())
    others = [tensor for _, tensor in failure.variables.tensors]
    return bool(parameters) and not any(describe_tensor(each).requires_grad for each in parameters + others)


def _has_adapter_for_inference(failure: Failure) -> bool:
    tables = (attribute(module, "peft_config") for *_, module in failure.variables.modules)
    return any(
        attribute(config, "inference_mode") is True for table in tables for _, config in entries(table)
    )


def _not_a_number(failure: Failure) -> Iterator[str]:
    for name, tensor in failure.operands()[:1]:
        shape = shape_of(tensor)
        if failure.operation_name == "backward" and math.prod(shape) != 1:
            yield f"backward() starts from one number, but {name} is {shape}. Take its `.mean()` or `.sum()`."


def _find_cut(failure: Failure) -> Cut | None:
    # The innermost frame may be a trainer's, which was only handed the loss.
    for frame, place in failure.places():
        if isinstance(place.node, ast.Call):
            for node in operands_of(place.node):
                context = _Context(place.scope, frame.code.co_filename, node.lineno, scope_of(frame))
                flow = _Follower(failure.variables).follow(node, context)
                if isinstance(flow, Cut):
                    return flow
    return None

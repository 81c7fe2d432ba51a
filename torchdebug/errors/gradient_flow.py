"""Following a value back through the source, to the place where it lost its gradient. Runs nothing."""

import ast
import inspect
import linecache
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import FunctionType, MethodType
from typing import TypeAlias

from torch import nn

from torchdebug._introspect.frames import Frame
from torchdebug._introspect.module_paths import weights_in
from torchdebug._introspect.peek import attribute, is_a, peek, scope_of
from torchdebug._introspect.source import (
    SourcePosition,
    called_name,
    definition_of,
    last_binding,
    statements_of,
)
from torchdebug._torch_private.module_calls import children_of, is_module
from torchdebug._util.describe import describe_tensor, is_tensor
from torchdebug.errors.operands import operands_of
from torchdebug.errors.trace_result import Location
from torchdebug.errors.variables import Variables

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
    location: Location
    reason: str


Flow: TypeAlias = Cut | bool
"""True if a gradient would reach a parameter, False if no parameter is behind the value at all."""


@dataclass(frozen=True)
class _Context:
    """A place in a function or cell."""

    block: ast.AST | None
    filename: str
    line: int
    scope: Mapping[str, object]
    arguments: Mapping[str, Flow] = field(default_factory=dict)
    depth: int = 0


def flow_into(node: ast.expr, frame: Frame, place: SourcePosition, variables: Variables) -> Flow:
    context = _Context(place.scope, frame.code.co_filename, node.lineno, scope_of(frame))
    return _Follower(variables).follow(node, context)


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
        binding = last_binding(context.block, name, context.line)
        info = describe_tensor(value) if is_tensor(value := context.scope.get(name)) else None
        is_trained = bool(info and info.requires_grad and not info.grad_fn)
        if is_trained or not isinstance(binding, ast.Assign | ast.AugAssign):
            return context.arguments.get(name, bool(info and info.requires_grad))
        there = replace(context, line=binding.lineno)
        flow = self.follow(binding.value, there)
        if isinstance(binding, ast.AugAssign):
            flow = _joined([flow, self._name(name, there)])
        match binding:
            case ast.Assign([ast.Tuple([_, ast.Name(second)])], value) if second == name:
                if called_name(value) in ("max", "min", "topk", "sort"):
                    return self._cut(flow, binding, there, f"`{name}` holds indices, which have no gradient")
        is_optional = False
        if context.block:
            for block in statements_of(context.block):
                if isinstance(block, ast.With) and _spans(block, binding.lineno):
                    for mode in filter(
                        None, (_without_grad(item.context_expr, context) for item in block.items)
                    ):
                        flow = self._cut(flow, binding, there, f"it runs under torch.{mode}")
                elif isinstance(block, ast.If) and _spans(block, binding.lineno):
                    is_optional = is_optional or not _spans(block, context.line)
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
        """The flow out of a module or a function, given those into it."""
        if is_a(called, nn.Sequential) and is_module(called):
            for child in children_of(called).values():
                flows = [self._apply(child, flows, context)]
            return _joined(flows)
        owner = called.__self__ if type(called) is MethodType else called
        function = attribute(called, "forward") if is_module(called) else called
        function = function.__func__ if type(function) is MethodType else function
        function = inspect.unwrap(function) if type(function) is FunctionType else None
        is_users = function is not None and not str(function.__module__).startswith(
            ("torch.", "transformers.")
        )
        if function is None or not is_users or (definition := definition_of(function.__code__)) is None:
            return _joined([*flows, is_module(owner) and _is_trainable(owner)])
        names = [argument.arg for argument in definition.args.args]
        own = {names.pop(0): owner} if is_module(owner) and names else {}
        filename = function.__code__.co_filename
        scope = ChainMap(own, function.__globals__)
        inner = _Context(definition, filename, 0, scope, dict(zip(names, flows, strict=False)), context.depth)
        returns = [each for each in statements_of(definition) if isinstance(each, ast.Return)]
        flow = _joined(self.follow(each, replace(inner, line=each.lineno)) for each in returns)
        for decorator in definition.decorator_list:
            if (mode := called_name(decorator) or getattr(decorator, "attr", None)) in _NO_GRAD:
                return self._cut(flow, decorator, inner, f"`{definition.name}` runs under torch.{mode}()")
        return flow

    def _cut(self, flow: Flow, node: ast.expr | ast.stmt, context: _Context, reason: str) -> Flow:
        if flow is not True:
            return flow
        location = Location.near(self._variables.layer_of(context.scope.get("self")))
        code = linecache.getline(context.filename, node.lineno).strip()
        return Cut(replace(location, filename=context.filename, line=node.lineno, code=code), reason)


def _spans(block: ast.stmt, line: int) -> bool:
    return block.lineno <= line <= (block.end_lineno or 0)


def _without_grad(manager: ast.expr, context: _Context) -> str | None:
    """`no_grad()`, if the context manager switches gradients off."""
    match called_name(manager), manager:
        case "set_grad_enabled", ast.Call(_, [mode]) if peek(mode, context.scope) is False:
            return "set_grad_enabled(False)"
        case name, ast.Call(_, []) if name in _NO_GRAD:
            return f"{name}()"
    return None


def _joined(flows: Iterable[Flow]) -> Flow:
    found = list(flows)
    return True in found or next((flow for flow in found if flow), False)


def _is_trainable(module: nn.Module) -> bool:
    return any(describe_tensor(tensor).requires_grad for tensor in weights_in(module))

"""Says where the input of the failing layer came from."""

import ast

from torch import nn

from torchdebug._introspect.module_paths import (
    class_name,
    forward_code,
    join_path,
    module_at,
    routes_to,
)
from torchdebug._introspect.peek import is_a, peek, scope_of
from torchdebug._introspect.source import assigned_value, place_of, quoted
from torchdebug._torch_private.module_calls import children_of, is_module
from torchdebug._util.describe import is_tensor
from torchdebug.errors.failure import Failure
from torchdebug.errors.graph import last_layer_before
from torchdebug.errors.module_stack import ModuleCall

_KEEP_THE_SHAPE = ("torch.nn.modules.activation", "torch.nn.modules.dropout")


def source_of_input(failure: Failure) -> str:
    """Return words such as ` from head.0 (Flatten)`, or nothing if the source is unknown.

    If the code does not show the source, they name the last layer in the autograd graph, with `after`.
    """
    value = failure.calls[-1].first_argument
    parents = [None, *failure.calls[:-1]]
    for call, parent in zip(reversed(failure.calls), reversed(parents), strict=True):
        if call.first_argument is not value:  # Go outwards only while each call just passed the value on.
            break
        source = _previous_in_sequential(failure, call, parent) or _in_calling_code(failure, call, parent)
        if source:
            return f" from {source}"
    layer = last_layer_before(value, failure.variables) if is_tensor(value) else None
    module = module_at(layer.model, layer.path) if layer and layer.path else None
    return "" if module is None else f" after {layer} ({class_name(module)})"


def _previous_in_sequential(failure: Failure, call: ModuleCall, parent: ModuleCall | None) -> str | None:
    """Name the last module before the call that can have changed the shape or the dtype."""
    if parent is None or call.other_paths:
        return None
    if forward_code(parent.module) is not nn.Sequential.forward.__code__:  # A subclass may do anything.
        return None
    previous = None
    for name, child in children_of(parent.module).items():
        path = join_path(parent.route.path, name)
        if path == call.route.path:
            return _titled(failure, *previous) if previous else None
        if type(child).__module__ not in _KEEP_THE_SHAPE or is_a(child, nn.GLU):
            previous = (path, child)
    return None


def _in_calling_code(failure: Failure, call: ModuleCall, parent: ModuleCall | None) -> str | None:
    """Name the expression that the calling line passes, or that was assigned to the variable it passes."""
    if call.caller is None or call.caller.library == "torch":
        return None
    place = place_of(call.caller)
    node = place.node
    scope = scope_of(call.caller)
    if not (isinstance(node, ast.Call) and node.args and peek(node.func, scope) is call.module):
        return None
    argument = node.args[0]
    source = assigned_value(argument.id, place) if isinstance(argument, ast.Name) else argument
    if source is None or isinstance(source, ast.Starred):
        return None
    if parent is None:
        return quoted(source)
    # Only `self.layer(...)` is looked up, as a variable or an index may have changed since.
    if isinstance(source, ast.Call) and isinstance(source.func, ast.Attribute):
        maker = peek(source.func, {"self": parent.module})
        routes = routes_to(maker, parent.module) if is_module(maker) else []
        if len(routes) == 1:
            return _titled(failure, parent.route.then(routes[0]).path, maker)
    return f"{quoted(source)} in {failure.name_of(parent)}" if parent.route.path else quoted(source)


def _titled(failure: Failure, path: str, module: nn.Module) -> str:
    return f"{failure.layer_at(path)} ({class_name(module)})"

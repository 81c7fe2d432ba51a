"""The values in a failure's frames and statements, under the names that the user's code gives them."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import nn

from torchdebug._introspect.frames import Frame
from torchdebug._introspect.layer_names import Layer, ModelNames
from torchdebug._introspect.module_paths import modules_in, weights_in
from torchdebug._introspect.peek import UNKNOWN, is_a, peek, scope_of
from torchdebug._introspect.source import SourcePosition, called_name, statements_of, targets_of
from torchdebug._introspect.tensors import tensors_by_path
from torchdebug._torch_private.dispatch import has_own_dispatch, unobserved
from torchdebug._torch_private.module_calls import plain_attributes_of, tensors_of
from torchdebug._util.describe import is_tensor

_HIDDEN = re.compile(r"_+|_\d+|_i+\d*|_[iod]h|In|Out|__\w+__|_torchdebug.*|\..*")
_MOST_FRAMES = 40
_MOST_ENTRIES = 32
_LONGEST_STRING = 40
_KEEP_SHAPE = frozenset(
    {"float", "double", "half", "long", "int", "bool", "to", "cpu", "cuda", "type_as", "contiguous"}
    | {"clone", "detach", "abs", "exp", "log", "sqrt", "square", "relu", "sigmoid", "tanh", "softmax"}
)


def is_hidden(name: str) -> bool:
    """Whether `name` is IPython's, Python's or torchdebug's, and not the user's."""
    return bool(_HIDDEN.fullmatch(name))


def tensors_among(values: Mapping[str, object], depth: int = 2) -> dict[str, torch.Tensor]:
    """Return the tensors among `values` and the first few inside each container, by names like `batch[0]`."""
    return {
        name + path: tensor
        for name, value in values.items()
        for path, tensor in tensors_by_path(value, _MOST_ENTRIES**2, depth=depth, width=_MOST_ENTRIES)[0]
    }


class Variables:
    """An index of the models and tensors in a traceback's frames, used to name them as the user would."""

    def __init__(self, frames: Sequence[Frame]) -> None:
        middle = range(_MOST_FRAMES // 2, len(frames) - _MOST_FRAMES // 2)
        kept = [frame for index, frame in enumerate(frames) if index not in middle]
        self._frames = [frame for frame in reversed(kept) if frame.library != "torch"]

    @cached_property
    def names(self) -> ModelNames:
        """The models. The user's own name for one comes before a library's."""
        users = [frame for frame in self._frames if frame.library is None]
        return ModelNames([*_variables_in(users), *_variables_in(self._frames)])

    @cached_property
    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        found: list[tuple[str, torch.Tensor]] = []
        for name, value in _variables_in(self._frames):
            found += tensors_among({name: value}).items()
        return found

    @cached_property
    def modules(self) -> list[tuple[Layer, nn.Module]]:
        """Every module of every model, the models themselves included."""
        return [
            (Layer(self.names, model, path), module)
            for model in self.names.models.values()
            for path, module in modules_in(model)
        ]

    @cached_property
    def owners(self) -> dict[int, tuple[Layer, str]]:
        """Maps the `id` of a parameter or buffer to its layer and its attribute."""
        owners: dict[int, tuple[Layer, str]] = {}
        for layer, module in self.modules:
            for name, tensor in tensors_of(module).items():
                owners.setdefault(id(tensor), (layer, name))
        return owners

    def layer_of(self, module: object) -> Layer | None:
        return next((layer for layer, each in self.modules if each is module), None)

    def parameters(self) -> Iterator[torch.Tensor]:
        for model in self.names.models.values():
            yield from (tensor for tensor in weights_in(model) if is_a(tensor, nn.Parameter))

    def attributes(self) -> Iterator[tuple[Layer, nn.Module, str, torch.Tensor]]:
        """Yield the layer, the module, the attribute and the tensor, for each tensor that a module keeps."""
        for layer, module in self.modules:
            for name, value in (plain_attributes_of(module) | tensors_of(module)).items():
                if is_a(value, torch.Tensor, list, tuple, dict):
                    for tensor in tensors_among({name: value}).values():
                        yield layer, module, name, tensor

    def parameter_name(self, tensor: object) -> str | None:
        if id(tensor) not in self.owners:
            return None
        layer, name = self.owners[id(tensor)]
        return f"{layer.name}.{name}"


def _variables_in(frames: Sequence[Frame]) -> list[tuple[str, object]]:
    """Return the frames' local variables, and then the globals of the user's code."""
    scopes = [frame.locals for frame in frames]
    scopes += [frame.live.f_globals for frame in frames if frame.library is None]
    distinct = {id(scope): scope for scope in scopes}.values()
    pairs = (pair for scope in distinct for pair in list(scope.items()))
    return [(name, value) for name, value in pairs if type(name) is str and not is_hidden(name)]


def is_simple(value: object) -> bool:
    """Whether `value` is a number or a short string, whose `repr` is safe and brief."""
    if type(value) is str:
        return len(value) <= _LONGEST_STRING
    return type(value) is float or (type(value) is int and value.bit_length() <= 64)


def values_in(nodes: Sequence[ast.AST], scope: Mapping[str, object]) -> dict[str, object]:
    """Return the known values that `nodes` mention, by their code: `batch['x']`, and not also `batch`."""
    found: dict[str, object] = {}
    pending = list(reversed(nodes))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Lambda) or isinstance(getattr(node, "ctx", None), ast.Store):
            if not isinstance(node, ast.Subscript):
                continue
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            is_part_of_tensor = not isinstance(node, ast.Name) and is_tensor(peek(_base(node), scope))
            value = UNKNOWN if is_part_of_tensor else peek(node, scope)
            if value is not UNKNOWN and not is_hidden(ast.unparse(node)):
                found[ast.unparse(node)] = value
                continue
        pending += reversed(list(ast.iter_child_nodes(node)))
    return found


def statement_values(frame: Frame, place: SourcePosition) -> dict[str, object]:
    nodes: list[ast.AST] = list(place.expressions)
    # The target of `+=` is read as well as written.
    if isinstance(place.statement, ast.AugAssign) and nodes[0] is place.statement.target:
        nodes[0] = ast.parse(ast.unparse(place.statement.target), mode="eval").body
    return values_in(nodes, scope_of(frame))


def loop_counters(frame: Frame, place: SourcePosition) -> dict[str, object]:
    """The simple variables of the loops around the statement, and those that the loops count up by one."""
    names = []
    for loop in place.loops:
        names += targets_of(loop)
        for statement in statements_of(loop):
            match statement:
                case ast.AugAssign(ast.Name(name), ast.Add(), ast.Constant(1)):
                    names.append(name)
    for generator in (each for node in place.nodes for each in getattr(node, "generators", ())):
        names += [node.id for node in ast.walk(generator.target) if isinstance(node, ast.Name)]
    scope = scope_of(frame)
    return {name: scope[name] for name in names if is_simple(scope.get(name)) and not is_hidden(name)}


def operands_of(node: ast.AST | None) -> list[ast.expr]:
    """What the operation `node` was applied to."""
    match node:
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right) | ast.Compare(left, _, [right]):
            return [left, right]
        case ast.Subscript(value, key):
            return [value, *_flattened([key])]
        case ast.Call(function, arguments, keywords):
            receiver = [function.value] if isinstance(function, ast.Attribute) else []
            return _flattened([*receiver, *arguments, *(keyword.value for keyword in keywords)])
    return []


def same_shaped(node: ast.expr, scope: Mapping[str, object]) -> ast.expr:
    """Strip operations that keep the shape: return `mask` for `~mask`, `mask == 0` or `mask.float()`."""
    match node:
        case ast.UnaryOp(_, inner) | ast.Compare(inner, _, [ast.Constant()]):
            return same_shaped(inner, scope)
        case ast.BinOp(left, _, right) if type(peek(right, scope)) in (int, float):
            return same_shaped(left, scope)
        case ast.BinOp(left, _, right) if type(peek(left, scope)) in (int, float):
            return same_shaped(right, scope)
        case ast.Call(ast.Attribute(inner)) if called_name(node) in _KEEP_SHAPE:
            return same_shaped(inner, scope)
    return node


def _flattened(nodes: Sequence[ast.expr]) -> list[ast.expr]:
    """Replace each list or tuple, such as the first argument of `torch.cat`, with its items."""
    return [item for node in nodes for item in getattr(node, "elts", [node])]


def _base(node: ast.Attribute | ast.Subscript) -> ast.expr:
    """`x` for `x.T`, `x[0]` and `x.shape[0]`."""
    inner = node.value
    return inner.value if isinstance(inner, ast.Attribute) and inner.attr == "shape" else inner


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether one is the other, or both are views of one storage."""
    with unobserved():
        if any(each.layout is not torch.strided or has_own_dispatch(each) for each in (first, second)):
            return first is second
        return first.untyped_storage() is second.untyped_storage()

"""Turning variables into the plain data of a typed table."""

import types
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from torchdebug._introspect.module_paths import modules_in
from torchdebug._introspect.peek import attribute, is_a
from torchdebug._introspect.tensors import tensors_by_path
from torchdebug._introspect.values import brief, length_of, type_name
from torchdebug._torch_private.dispatch import without_overrides
from torchdebug._torch_private.module_calls import tensors_of
from torchdebug._torch_private.storages import gradient_of
from torchdebug._util.describe import MOST_ELEMENTS_READ, describe_tensor, is_tensor
from torchdebug._util.sizes import format_size
from torchdebug._util.tensor_info import TensorInfo
from torchdebug._util.text import counted, listed
from torchdebug.reports.frames import Group, Kind, VariableRow, VariablesReport
from torchdebug.reports.parts import Text
from torchdebug.shell.annotations import contradictions

Cells = tuple[str | Text, ...]

_MOST_ROWS = 50
_MOST_TENSORS_READ = 1_000
_MOST_ELEMENTS_OF_ALL = 2**27
_MOST_ITEMS = 100_000
_MOST_ITEMS_OF_ONE = 2_000
_DEFINITIONS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
_CLASSES: dict[Kind, type] = {
    "Tensors": torch.Tensor,
    "Modules": torch.nn.Module,
    "Optimizers": torch.optim.Optimizer,
    "Loaders": DataLoader,
}


class Lister:
    """Makes tables of variables, and limits how much tensor data it reads for all of them together.

    It caches rows by `id`, so it must not outlive the values that it has seen.
    """

    def __init__(self, *, values: bool = True) -> None:
        """Without `values`, no tensor's data is read: the device may be full."""
        self._reads_left = _MOST_TENSORS_READ if values else 0
        self._elements_left = _MOST_ELEMENTS_OF_ALL
        self._known: dict[int, Cells] = {}
        self._describers: dict[Kind, Callable[[Any], Cells]] = {
            "Tensors": self._tensor,
            "Modules": _module,
            "Optimizers": _optimizer,
            "Loaders": _loader,
            "Containers of tensors": self._container,
            "Other": lambda value: (brief(value),),
        }

    def table(self, variables: Mapping[Any, object], frame: types.FrameType | None = None) -> VariablesReport:
        """With `frame`, arguments that contradict their annotations are flagged."""
        items_each = min(max(_MOST_ITEMS // (len(variables) + 1), 8), _MOST_ITEMS_OF_ONE)
        members: dict[Kind, list[tuple[str, object]]] = defaultdict(list)
        definitions = []
        for key, value in variables.items():
            name = key if type(key) is str else brief(key)
            if name.startswith(".") or (name.startswith("__") and name.endswith("__")):
                continue
            if is_a(value, *_DEFINITIONS):
                definitions.append(name)
            else:
                members[_kind_of(value, items_each)].append((name, value))
        groups = tuple(self._group(kind, members[kind]) for kind in self._describers if kind in members)
        flagged = () if frame is None else tuple(contradictions(frame, variables))
        return VariablesReport(groups, tuple(definitions), flagged)

    def _group(self, kind: Kind, members: list[tuple[str, object]]) -> Group:
        shown: list[VariableRow] = []
        left_out = []
        for index, (name, value) in enumerate(members):
            is_shown = index < _MOST_ROWS
            if not is_shown and kind == "Tensors" and self._reads_left > 0 and index < _MOST_TENSORS_READ:
                # A tensor with a NaN gets a row even when the table is full.
                is_shown = any(map(_is_warning, self._cells(kind, value))) and len(shown) < 2 * _MOST_ROWS
            if is_shown:
                shown.append(VariableRow(name, self._cells(kind, value)))
            else:
                left_out.append(name)
        return Group(kind, tuple(shown), tuple(left_out))

    def _cells(self, kind: Kind, value: object) -> Cells:
        if id(value) not in self._known:
            try:
                self._known[id(value)] = self._describers[kind](value)
            except Exception:  # Half built, or changed by another thread: the rest of the table still helps.
                self._known[id(value)] = (type_name(value),)
        return self._known[id(value)]

    def _describe(self, tensor: torch.Tensor) -> TensorInfo:
        if self._reads_left <= 0 or self._elements_left <= 0:
            return describe_tensor(tensor)
        info = describe_tensor(tensor, values=True)
        self._reads_left -= 1
        if info.values:
            with without_overrides():
                self._elements_left -= min(tensor.numel(), MOST_ELEMENTS_READ)
        return info

    def _tensor(self, tensor: torch.Tensor) -> Cells:
        info = self._describe(tensor)
        gradient: str | Text = info.grad_fn or ("requires grad" if info.requires_grad else "")
        if (grad := gradient_of(tensor)) is not None:
            is_broken = _is_non_finite(self._describe(grad))
            gradient = Text("grad has NaN or inf", "warning") if is_broken else f"{gradient}, has grad"
        values = Text(str(info.values or ""), "warning" if _is_non_finite(info) else "plain")
        return str(info), format_size(info.nbytes), gradient, values

    def _container(self, container: object) -> Cells:
        tensors, complete = tensors_by_path(container, _MOST_ITEMS_OF_ONE)
        infos = [(path, self._describe(tensor)) for path, tensor in tensors]
        size = "" if complete else "at least "
        size += format_size(sum(info.nbytes for _, info in infos))
        # Those with a NaN come first, since only a few are named.
        infos.sort(key=lambda entry: not _is_non_finite(entry[1]))
        holds = [
            f"{path} {info} ({info.values})" if _is_non_finite(info) else f"{path} {info}"
            for path, info in infos
        ]
        is_broken = _is_non_finite(infos[0][1])
        return brief(container), size, Text(listed(holds), "warning" if is_broken else "plain")


def _is_non_finite(info: TensorInfo) -> bool:
    return info.values is not None and info.values.has_non_finite


def _is_warning(cell: str | Text) -> bool:
    return isinstance(cell, Text) and cell.tone == "warning"


def _kind_of(value: object, most_items: int) -> Kind:
    for kind, base in _CLASSES.items():
        if type.__subclasscheck__(base, type(value)):
            return kind
    try:
        return "Containers of tensors" if tensors_by_path(value, most_items)[0] else "Other"
    except Exception:
        return "Other"


def _count(parameters: list[torch.Tensor]) -> int:
    with without_overrides():
        return sum(parameter.numel() for parameter in parameters)


def _module(module: torch.nn.Module) -> Cells:
    tensors = {id(each): each for _, part in modules_in(module) for each in tensors_of(part).values()}
    parameters = [tensor for tensor in tensors.values() if is_a(tensor, torch.nn.Parameter)]
    with without_overrides():
        places = {f"{str(each.dtype).removeprefix('torch.')} {each.device}": None for each in parameters}
        frozen = _count([parameter for parameter in parameters if not parameter.requires_grad])
    count = f"{_count(parameters):,}"
    if frozen:
        count += f" ({frozen:,} frozen)"
    # A compiled module asks the one inside it, and a scripted one keeps the flag out of reach.
    flags = (attribute(part, "training") for _, part in modules_in(module))
    mode = next(("train" if flag else "eval" for flag in flags if type(flag) is bool), "")
    return _module_title(module), count, listed(list(places)), mode


def _module_title(module: torch.nn.Module) -> str:
    """Return the class's name, with the settings of torch's own layers. A user's `extra_repr` is not run."""
    is_torchs = type.__repr__(type(module)).startswith("<class 'torch.nn.modules.")
    settings = type(module).extra_repr(module) if is_torchs else ""
    if len(settings) > 60:
        settings = settings[:60].rpartition(", ")[0] + ", ..."
    return f"{type_name(module)}({settings})" if settings else type_name(module)


def _optimizer(optimizer: torch.optim.Optimizer) -> Cells:
    groups = attribute(optimizer, "param_groups")
    rates = [group.get("lr") for group in groups]
    distinct_rates = dict.fromkeys(f"{rate:.3g}" if type(rate) is float else brief(rate) for rate in rates)
    parameters = [parameter for group in groups for parameter in group["params"]]
    state = [item for entry in attribute(optimizer, "state").values() for item in entry.values()]
    with without_overrides():
        size = sum(item.numel() * item.element_size() for item in state if is_tensor(item))
    return type_name(optimizer), listed(list(distinct_rates)), f"{_count(parameters):,}", format_size(size)


def _loader(loader: DataLoader[Any]) -> Cells:
    dataset = attribute(loader, "dataset")
    # A dataset's own __len__ is a user's code, and may read a disk.
    samples = len(dataset) if type(dataset) is TensorDataset else length_of(dataset)
    title = type_name(dataset) + ("" if samples is None else f" of {counted(samples, 'sample')}")
    batch_size = brief(attribute(loader, "batch_size"))
    return type_name(loader), title, batch_size, brief(attribute(loader, "num_workers"))

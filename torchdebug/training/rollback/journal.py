"""A record of the state that a unit can reach through its names, taken before it runs."""

import operator
import queue
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdebug._sizes import KIB, MIB
from torchdebug._torch_private.module_calls import plain_attributes_of
from torchdebug._torch_private.training import batches_yielded, tables_of
from torchdebug.training.rollback import containers
from torchdebug.training.rollback.kinds import Kind, is_trainer, is_users, kind_of, users_classes
from torchdebug.training.rollback.randomness import GENERATORS, Randomness
from torchdebug.training.rollback.tensors import Label, Tensors, is_copyable, spell
from torchdebug.training.rollback.usage import usage_of_function

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})

MOST_OBJECTS = 50_000
# A longer container is not looked into, and is copied only if the code changes it other than by appending.
_LONGEST = 256
_LIBRARY_DEPTH = 2
# Tensors and arrays are copied up to these sizes, and watched beyond them.
_SMALL, _BUFFER, _MUTATED = 4 * KIB, MIB, 256 * MIB


class Journal:
    """With `snapshot`, weights, gradients and optimizer state are copied to the host; without, never copied."""

    def __init__(self, mutated: frozenset[str], *, snapshot: bool) -> None:
        self.snapshot = snapshot
        self.tensors, self.randomness = Tensors(), Randomness()
        self.undo: list[containers.Undo] = []
        self.generators: list[object] = []
        self.models: dict[str, nn.Module] = {}
        self.optimizers: list[Optimizer] = []
        self.trainers: dict[int, Label] = {}
        self.unrestorable: dict[int, tuple[Label, object, int | None]] = {}
        """Iterators and the like, each with how far it had got, where that can be told."""
        self.seen: dict[int, object] = {}
        self._mutated = set(mutated)
        self._pending: deque[tuple[Label, str, Any, int]] = deque()
        self._sized: list[tuple[Label, str, Any, int]] = []
        self._count = 0

    def add(self, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            self._later(name, name, value, 0)
        while self._pending and self._count <= MOST_OBJECTS:
            self._visit(*self._pending.popleft())
        # Only now is it known what all the reachable code changes in place.
        for label, name, value, most in self._sized:
            self._save(label, value, _MUTATED if name in self._mutated else most)
        self._sized.clear()

    def obstacles(self) -> Iterator[str]:
        if self._count > MOST_OBJECTS:
            yield f"the step can reach more than {MOST_OBJECTS:,} objects"
        for label, value, before in self.unrestorable.values():
            if before is None or _progress(value) != before:
                yield f"{spell(label)} {'may have' if before is None else 'has'} moved on, and cannot be rewound"
        yield from self.tensors.obstacles()

    def restore(self) -> None:
        for undo in reversed(self.undo):
            undo()
        self.tensors.restore()
        self.randomness.restore()

    def _later(self, label: Label, name: str, value: object, depth: int) -> None:
        if type(value) not in ATOMS and id(value) not in self.seen:
            self.seen[id(value)] = value
            self._pending.append((label, name, value, depth))

    def _visit(self, label: Label, name: str, value: Any, depth: int) -> None:
        """`name` is the last name on the way to `value`, and `depth` counts the libraries' objects on that way."""
        kind = type(value)
        self._count += 1
        if issubclass(kind, Tensor):
            self._tensor(label, name, value, _SMALL)
        elif issubclass(kind, nn.Module):
            self.models[spell(label)] = value
            self._module(label, value)
        elif issubclass(kind, dict | list | tuple | set | deque | bytearray | np.ndarray):
            self._container(label, name, value, depth)
        elif issubclass(kind, GENERATORS):
            self.generators.append(value)
            self.randomness.add(value)
        elif kind is FunctionType:
            self._function(label, value)
        elif kind is MethodType or kind is partial:
            parts = (
                (value.__self__, value.__func__)
                if kind is MethodType
                else (value.func, value.args, value.keywords)
            )
            for part in parts:
                self._later(label, name, part, depth)
        elif issubclass(kind, type):
            self._class(value)
        elif not issubclass(kind, ModuleType):
            self._instance(label, name, value, depth)
        elif is_users(value.__name__) and value.__name__ != "__main__":
            self._attributes(
                label, {key: item for key, item in vars(value).items() if key[:2] != "__"}, depth
            )
            self.undo.append(containers.contents(vars(value)))

    def _tensor(self, label: Label, name: str, tensor: Tensor, most: int) -> None:
        is_weight = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
        if self.snapshot and is_weight:
            self.tensors.copy(label, tensor, to_host=True)
            self.undo.append(partial(setattr, tensor, "grad", None))
            if tensor.grad is not None:
                self.undo[-1] = partial(_put_gradient, tensor, tensor.grad.to("cpu", copy=True))
        elif is_weight or not is_copyable(tensor):
            self.tensors.watch(label, tensor)
        else:
            self._sized.append((label, name, tensor, most))

    def _save(self, label: Label, value: Any, most: int) -> None:
        if isinstance(value, Tensor):
            if value.nbytes <= most:
                self.tensors.copy(label, value, to_host=self.snapshot)
            else:
                self.tensors.watch(label, value)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= most and value.flags.writeable:
                self.undo.append(containers.contents(value))
            elif most == _MUTATED:
                self.unrestorable[id(value)] = label, value, None
        elif most == _MUTATED or (isinstance(value, deque) and value.maxlen):
            self.undo.append(containers.contents(value))
        else:
            self.undo.append(containers.length(value))

    def _module(self, label: Label, module: nn.Module) -> None:
        (parameters, buffers, children), hooks = tables_of(module)
        for table in (vars(module), parameters, buffers, children, *hooks):
            if isinstance(table, dict):  # A scripted module keeps its tables in C++.
                self.undo.append(partial(containers.refill_dict, table, dict(table)))
        for table, most in ((parameters, 0), (buffers, _MUTATED if self.snapshot else _BUFFER)):
            for name, tensor in table.items():
                if tensor is not None and id(tensor) not in self.seen:
                    self.seen[id(tensor)] = tensor
                    self._tensor((label, name), name, tensor, most)
        for table in filter(None, hooks):
            self._later((label, "hooks"), "hooks", tuple(table.values()), 0)
        self._attributes(label, plain_attributes_of(module), 0)
        self._later(label, "", type(module), 0)
        for name, child in children.items():
            if child is not None and id(child) not in self.seen:
                self.seen[id(child)] = child
                self._module((label, name), child)

    def _container(self, label: Label, name: str, value: Any, depth: int) -> None:
        if isinstance(value, np.ndarray) or len(value) > _LONGEST:
            if not depth and not isinstance(value, tuple):
                self._sized.append((label, name, value, 16 * _SMALL))
            return
        if not depth and not isinstance(value, tuple):
            self.undo.append(containers.contents(value))
        for key, item in dict.items(value) if isinstance(value, dict) else enumerate(value):
            if type(item) not in ATOMS:
                self._later((label, [key]), name, item, depth)

    def _attributes(self, label: Label, attributes: Mapping[str, object], depth: int) -> None:
        for name, value in attributes.items():
            if type(value) not in ATOMS:
                self._later((label, name), name, value, depth)

    def _function(self, label: Label, function: FunctionType) -> None:
        self._later(label, "", getattr(function, "__wrapped__", None), 0)
        if not is_users(function.__globals__.get("__name__", "__main__")):
            return
        usage, namespace = usage_of_function(function.__code__), function.__globals__
        self._mutated |= usage.mutated
        for name in usage.read:
            if name in namespace or name in usage.assigned:
                self.undo.append(containers.binding(namespace, name))
                self._later(name, name, namespace.get(name), 0)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if cell != CellType():
                self.undo.append(partial(setattr, cell, "cell_contents", cell.cell_contents))
                self._later(name, name, cell.cell_contents, 0)
        self._later(label, "", function.__defaults__, 0)

    def _class(self, kind: type) -> None:
        for base in users_classes(kind):
            members = {
                name: value
                for name, value in vars(base).items()
                if name == "__call__" or name[0] != "_" or name[1:2] != "_"
            }
            self._attributes(base.__name__, members, 0)
            self.undo += [
                partial(setattr, base, name, value)
                for name, value in members.items()
                if type(value) in (int, float)
            ]

    def _instance(self, label: Label, name: str, value: Any, depth: int) -> None:
        kind, attributes = kind_of(type(value)), _attributes_of(value)
        if is_trainer(type(value)):
            self.trainers[id(value)] = label
        if isinstance(value, Optimizer) and "param_groups" in attributes:
            self._optimizer(label, value)
        elif kind is Kind.OWNED:
            self.undo.append(partial(_put_attributes, value, dict(attributes)))
            self._attributes(label, attributes, 0)
            self._later(label, "", type(value), 0)
        elif _is_consumable(value, depth) or (
            name in self._mutated and isinstance(value, Sized) and not depth
        ):
            self.unrestorable[id(value)] = label, value, _progress(value)
        elif kind is Kind.LIBRARY and depth < _LIBRARY_DEPTH:
            if not depth and (
                counters := {key: item for key, item in attributes.items() if type(item) is int}
            ):
                self.undo.append(partial(_put_counters, value, counters))
            self._attributes(label, attributes, depth + 1)

    def _optimizer(self, label: Label, optimizer: Optimizer) -> None:
        self.optimizers.append(optimizer)
        self.seen[id(optimizer.state)] = self.seen[id(optimizer.param_groups)] = optimizer
        self.undo += map(containers.contents, (vars(optimizer), optimizer.param_groups, optimizer.state))
        self._attributes(label, vars(optimizer), 0)
        for group in optimizer.param_groups:
            self.undo.append(containers.contents(group))
            self._attributes(label, {key: item for key, item in group.items() if key != "params"}, 0)
            for parameter in group["params"]:
                self._later(f"a parameter of {spell(label)}", "", parameter, 0)
        for entry in optimizer.state.values() if self.snapshot else ():
            self.undo.append(containers.contents(entry))
            for key, item in entry.items():
                if isinstance(item, Tensor):
                    self.tensors.copy((label, key), item, to_host=True)
                else:
                    self._later((label, key), key, item, 0)


def _attributes_of(value: object) -> dict[str, Any]:
    """Past any `__getattr__` or property."""
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        slots = [name for base in users_classes(type(value)) for name in vars(base).get("__slots__", ())]
        return {name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)}
    return attributes


def _put_attributes(value: object, saved: dict[str, Any]) -> None:
    if (attributes := _attributes_of(value)) is getattr(value, "__dict__", None):
        containers.refill_dict(attributes, saved)
    else:
        _put_counters(value, saved)


def _put_counters(value: object, saved: dict[str, Any]) -> None:
    for name, item in saved.items():
        if _attributes_of(value).get(name) is not item:
            object.__setattr__(value, name, item)


def _put_gradient(tensor: Tensor, saved: Tensor) -> None:
    tensor.grad = None
    tensor.grad = saved.to(tensor.device, copy=True)


def _is_consumable(value: object, depth: int) -> bool:
    if depth:  # Of what libraries keep inside, only a loader's persistent workers feed training.
        return batches_yielded(value) is not None
    if hasattr(type(value), "readable"):
        return not value.closed and value.readable() and not value.writable()  # type: ignore[attr-defined]
    return hasattr(type(value), "__next__") or isinstance(value, queue.Queue | queue.SimpleQueue)


def _progress(value: Any) -> int | None:
    if (yielded := batches_yielded(value)) is not None:
        return yielded
    return None if (left := operator.length_hint(value, -1)) < 0 else left

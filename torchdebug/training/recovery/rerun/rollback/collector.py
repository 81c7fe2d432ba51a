"""Walks all that a step can reach from its variables. Each object is saved, ignored, or refused by name."""

import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Mapping, MutableMapping
from functools import cached_property, partial
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.backends import cudnn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.module_calls import registered_in
from torchdebug._torch_private.training import all_hooks_of
from torchdebug._util.interpreter import collector_paused
from torchdebug._util.randomness import GENERATORS, Randomness
from torchdebug.training.recovery.rerun.rollback import kinds
from torchdebug.training.recovery.rerun.rollback.gradients import Gradients
from torchdebug.training.recovery.rerun.rollback.journal import Journal, builtin_class_of
from torchdebug.training.recovery.rerun.rollback.kinds import IMMUTABLE
from torchdebug.training.recovery.rerun.rollback.tensors import MOST_COPIED, Label, Tensors, is_weight, spell
from torchdebug.training.recovery.rerun.usage import Usage, usage_of_function

# These bound the time that saving takes at each step.
_MOST_OBJECTS = 50_000
_MOST_ITEMS = 1_000_000
_MOST_TOKENIZER_SETTINGS = 100  # A larger dict is a vocabulary.

_CONTAINERS = (dict, list, set, deque, tuple, frozenset)
_BUILTIN_MUTABLE = frozenset({dict, OrderedDict, list, set})
_WRAPPERS = (MethodType, BuiltinFunctionType, MethodWrapperType, staticmethod, classmethod, partial)
_PROPERTIES = (property, cached_property)
_WRAPPED_PARTS = ("__self__", "__func__", "func", "args", "keywords", "fget", "fset")
# What `abc` and `namedtuple` put in a class.
_CLASS_PLUMBING = ("_abc_data", "_tuplegetter")
# What using an instance does not call. From Python 3.14 a class computes its annotations in a function.
_NOT_CALLED = ("__init__", "__annotate_func__")


class StateCollector:
    """Holds the saved state. With `snapshot` that includes weights, gradients and optimizer state."""

    def __init__(self, *, snapshot: bool) -> None:
        self.snapshot = snapshot
        self.journal = Journal()
        self.tensors = Tensors(snapshot=snapshot)
        self.gradients = Gradients()
        self.randomness = Randomness()
        self.refusals: list[str] = []
        """A reason for each thing that was reached and cannot be restored."""
        self.seen: dict[int, object] = {}
        """The objects reached, by id. Holding them keeps the ids from being used again."""
        self.models: dict[str, nn.Module] = {}
        self.loaders: list[tuple[Label, DataLoader[Any]]] = []
        """These are not looked into until `add_loaders` is called."""
        self.cudnn_dropouts: list[Label] = []
        """Recurrent layers that keep their dropout's state in cuDNN, where nothing can restore it."""
        self.functions: dict[str, Usage] = {}
        """The user's functions, by their own names and by those of the variables that hold them."""
        self.imports: set[str] = set()
        """The modules that the step's code may import."""
        self.bars: list[tuple[Label, Any]] = []
        """The tqdm bars that wrap an iterable. It is not followed, as it is usually the loop's own."""
        self._classes: set[type] = set()
        self._pending: deque[tuple[Label, Any]] = deque()

    def add_variables(self, namespace: MutableMapping[str, Any], usage: Usage) -> None:
        """Save the variables that some code reads, and all that they lead to."""
        self._variables(namespace, usage)
        self._walk()

    def add(self, name: str, value: object) -> None:
        self._reach(name, value)
        self._walk()

    def add_loaders(self) -> None:
        """Save the samplers and datasets of the DataLoaders that have been reached."""
        while self.loaders:
            self._attributes(*self.loaders.pop())
            self._walk()

    def _walk(self) -> None:
        with collector_paused():  # The copies are no garbage, and would set off collection after collection.
            while self._pending and len(self.seen) <= _MOST_OBJECTS:
                self._visit(*self._pending.popleft())
        if self._pending:
            self.refusals.append(f"the step can reach more than {_MOST_OBJECTS:,} objects")
            self._pending.clear()
        self.tensors.save_added()

    def _reach(self, label: Label, value: object) -> None:
        kind = type(value)
        if kind in _BUILTIN_MUTABLE and not value:
            self.journal.empty_containers.append(value)
        elif kind not in IMMUTABLE and id(value) not in self.seen:
            self.seen[id(value)] = value
            self._pending.append((label, value))

    def _reach_all(self, label: Label, attributes: Mapping[str, object]) -> None:
        for name, value in attributes.items():
            if type(value) not in IMMUTABLE:
                self._reach((label, name), value)

    def _visit(self, label: Label, value: Any) -> None:
        kind = type(value)  # `isinstance` would ask a proxy for its class, and so run the user's code.
        if issubclass(kind, Tensor):
            self._tensor(label, value)
        elif issubclass(kind, nn.Module):
            self.models[spell(label)] = value
            self._module(label, value)
        elif issubclass(kind, _CONTAINERS):
            self._container(label, value)
        elif issubclass(kind, Optimizer):
            self._optimizer(label, value)
        elif issubclass(kind, GENERATORS):
            self.randomness.add(value)
        elif issubclass(kind, DataLoader):
            self.loaders.append((label, value))
        elif kind is FunctionType:
            self._function(label, value)
        elif kind in _WRAPPERS or kind in _PROPERTIES:
            for part in _WRAPPED_PARTS:
                self._reach(label, getattr(value, part, None))
        elif kind is weakref.ref:
            self._reach(label, value())
        elif issubclass(kind, type):
            self._class(value)
            if kinds.is_users_module(value.__module__):  # The step may make an instance.
                self._reach(label, value.__init__)
        elif issubclass(kind, ModuleType):
            if kinds.is_users_module(value.__name__):
                self.journal.save_container(vars(value))
                self._reach_all(label, {key: item for key, item in vars(value).items() if key[:2] != "__"})
        elif kinds.is_ignored(value):
            if kind.__module__.startswith("tqdm.") and "n" in vars(value):
                self._bar(label, value)
        elif kinds.is_tokenizer(kind):
            self._tokenizer(value)
        elif kinds.is_plain(kind):
            self._attributes(label, value)
        else:
            way_out = "; make it a tensor" if kind is np.ndarray else ""
            reason = f"the step can reach {spell(label)}, and cannot restore its {kind.__name__}"
            self.refusals.append(reason + way_out)

    def _variables(self, namespace: MutableMapping[str, Any], usage: Usage) -> None:
        for name in sorted(usage.read):
            self.journal.save_variable(namespace, name)
            self._reach(name, namespace.get(name))
            if name in ("globals", "exec", "eval") and name not in namespace:
                self.refusals.append(f"the step uses {name}(), which can reach anything")
        if ".numpy" in usage.lookups or ".asarray" in usage.lookups:
            self.tensors.may_meet_numpy = True
        for name in usage.imports:
            as_relative = f"{namespace.get('__package__')}.{name}".rstrip(".")
            for module_name in (name, as_relative):
                self.imports.add(module_name)
                self._reach(module_name, sys.modules.get(module_name))

    def _attributes(self, label: Label, value: object) -> None:
        kind = type(value)
        if kind.__dictoffset__:
            attributes = object.__getattribute__(value, "__dict__")
            self.journal.save_container(attributes)
            self._reach_all(label, attributes)
        if getattr(kind, "__slots__", None) or not kind.__dictoffset__:
            self._reach_all(label, self.journal.save_attributes(value))
        self._class(kind)

    def _class(self, kind: type) -> None:
        """Save the class attributes and reach the methods, as far as the user wrote them."""
        if kind in self._classes:
            return
        self._classes.add(kind)
        for base in kind.__mro__:
            if kinds.is_users_module(base.__module__):
                for name, member in self.journal.save_attributes(base).items():
                    is_special = name.startswith("__") or type(member).__name__ in _CLASS_PLUMBING
                    if not is_special or (type(member) is FunctionType and name not in _NOT_CALLED):
                        self._reach((base.__name__, name), member)

    def _function(self, label: Label, function: FunctionType) -> None:
        module_name = function.__globals__.get("__name__", "__main__")
        if kinds.is_users_module(module_name):
            usage = usage_of_function(function.__code__)
            self.functions[function.__name__] = usage
            if isinstance(label, str):
                self.functions[label] = usage
            self._variables(function.__globals__, usage)
            self._reach(label, vars(function))
            self._reach((label, "__defaults__"), function.__defaults__)
            self._reach((label, "__kwdefaults__"), function.__kwdefaults__)
        elif "__wrapped__" in vars(function) or module_name.startswith("torchdebug."):
            self._reach(label, vars(function).get("__wrapped__"))  # The rest is a decorator's own business.
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._reach(name, self.journal.save_attributes(cell).get("cell_contents"))

    def _container(self, label: Label, container: Any) -> None:
        kind = builtin_class_of(container)
        size = kind.__len__(container)
        if size > _MOST_ITEMS:
            self.refusals.append(f"{spell(label)} has more than {_MOST_ITEMS:,} items")
            return
        if type(container) is not kind:
            self._attributes(label, container)
        if kind in (tuple, frozenset):
            contents = list(kind.__iter__(container))
        else:
            contents = self.journal.save_container(container)
        if IMMUTABLE.issuperset(map(type, contents)):
            return
        if size > _MOST_OBJECTS:
            self.refusals.append(f"{spell(label)} holds more than {_MOST_OBJECTS:,} objects")
            return
        items = kind.items(container) if isinstance(container, dict) else enumerate(contents)
        for key, item in items:
            self._reach(label, key)
            if size > MOST_COPIED and type(item) is Tensor and not item.requires_grad:
                self.tensors.watch((label, [key]), item)  # The quick way, for a long list of losses.
            else:
                self._reach((label, [key]), item)

    def _module(self, label: Label, module: nn.Module) -> None:
        """Its children and tensors come first, so that they are named `model.head.weight`."""
        for name, member in registered_in(module).items():
            if member is not None and id(member) not in self.seen:
                self.seen[id(member)] = member
                if isinstance(member, nn.Module):
                    self._module((label, name), member)
                else:
                    self._tensor((label, name), member, is_buffer=True)
        self._attributes(label, module)
        if isinstance(module, nn.RNNBase) and _has_cudnn_dropout(module):
            self.cudnn_dropouts.append(label)

    def _tensor(self, label: Label, tensor: Tensor, *, is_buffer: bool = False) -> None:
        self.tensors.add(label, tensor, is_buffer=is_buffer)
        self._reach(label, vars(tensor))
        if is_weight(tensor):
            for hooks in all_hooks_of(tensor):
                self._reach((label, "hooks"), hooks)
            if tensor.is_leaf and not self.snapshot:
                self.gradients.watch(tensor)

    def _optimizer(self, label: Label, optimizer: Optimizer) -> None:
        """Its state is as large as the weights. So it is copied for a snapshot, and otherwise watched."""
        state = vars(optimizer).get("state")
        if isinstance(state, dict):
            self.seen[id(state)] = state
            self.journal.save_container(state)
            for entry in state.values():
                if self.snapshot:
                    self._reach((label, "state"), entry)
                    self.tensors.copy_all((label, "state"), entry)
                elif isinstance(entry, dict):
                    self.journal.save_container(entry)
                    for tensor in tensors_in(entry, 1):
                        self.tensors.watch((label, "state"), tensor)
        self._attributes(label, optimizer)

    def _bar(self, label: Label, bar: Any) -> None:
        self.journal.save_variable(vars(bar), "n")  # So that the bar counts the step once.
        if type(vars(bar).get("iterable")) not in IMMUTABLE:
            self.bars.append((label, bar))

    def _tokenizer(self, tokenizer: object) -> None:
        """Save its settings, such as `padding_side` and `pad_token`. Its vocabulary is too slow to walk."""
        for value in self.journal.save_container(vars(tokenizer)):
            if type(value) is dict and len(value) <= _MOST_TOKENIZER_SETTINGS:
                self.journal.save_container(value)


def _has_cudnn_dropout(rnn: nn.RNNBase) -> bool:
    has_dropout = rnn.training and rnn.dropout > 0 and rnn.num_layers > 1
    return has_dropout and cudnn.enabled and any(each.is_cuda for each in rnn.parameters())

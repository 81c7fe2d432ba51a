"""What a savepoint needs of a model. Walking a large one is slow, so the next step reuses the result."""

import operator
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.backends import cudnn

from torchdebug._torch_private.module_calls import plain_attributes_of
from torchdebug._torch_private.training import tables_of
from torchdebug.training.recovery.rerun.rollback.containers import LONGEST_OPENED, Undo, contents
from torchdebug.training.recovery.rerun.rollback.kinds import ATOMS
from torchdebug.training.recovery.rerun.rollback.tensors import Label


class ModuleSurvey:
    """The tables of a module and its descendants, and what they held."""

    def __init__(self, label: Label, module: nn.Module) -> None:
        self.label = label
        self.tables: list[tuple[dict[str, Any], dict[str, Any]]] = []
        """Each with its copy."""
        self.descendants: dict[int, nn.Module] = {}
        self.parameters: list[tuple[Label, str, Tensor]] = []
        self.buffers: list[tuple[Label, str, Tensor]] = []
        self.undo: list[tuple[str, Undo]] = []
        """For its settings: short lists, sets and dicts of plain values, which lead nowhere."""
        self.others: list[tuple[Label, str, Any]] = []
        self.dropouts: list[Label] = []
        """Recurrent layers whose dropout may run in cuDNN."""
        self._classes: set[int] = set()
        self._containers: list[Any] = []
        self._is_reusable = True
        self._add(label, module, module)
        self._containers += [table for table, _ in self.tables]
        self._dicts = [each for each in self._containers if isinstance(each, dict) and each]
        self._sizes = list(map(len, self._containers))
        self._items = list(self._current_items())

    def is_current(self) -> bool:
        """Whether every table still holds the same objects. No Python code runs for each."""
        if not self._is_reusable or list(map(len, self._containers)) != self._sizes:
            return False
        return all(map(operator.is_, self._current_items(), self._items))

    def _current_items(self) -> "chain[Any]":
        return chain.from_iterable(chain(self._containers, map(dict.values, self._dicts)))

    def _add(self, label: Label, module: nn.Module, root: nn.Module) -> None:
        (parameters, buffers, children), hooks = tables_of(module)
        if isinstance(module, nn.RNNBase):
            self._is_reusable = False  # Whether it uses cuDNN is not in its tables.
            self.dropouts += [label] if _has_cudnn_dropout(module) else []
        for table in (vars(module), parameters, buffers, children, *hooks):
            if isinstance(table, dict):
                self.tables.append((table, dict(table)))
            else:  # A scripted module keeps its tables in C++.
                self._is_reusable = False
        for found, table in ((self.parameters, parameters), (self.buffers, buffers)):
            found += [((label, name), name, tensor) for name, tensor in table.items() if tensor is not None]
        self.others += [((label, "hooks"), "hooks", tuple(table.values())) for table in hooks if table]
        for name, value in plain_attributes_of(module).items():
            if _is_setting(value):
                self._containers.append(value)
                self.undo.append((name, contents(value)))
            elif type(value) not in ATOMS:
                self.others.append(((label, name), name, value))
        if id(type(module)) not in self._classes:
            self._classes.add(id(type(module)))
            self.others.append((label, "", type(module)))
        for name, child in children.items():
            if child is not None and child is not root and id(child) not in self.descendants:
                self.descendants[id(child)] = child
                self._add((label, name), child, root)


def _is_setting(value: Any) -> bool:
    if type(value) not in (dict, list, set) or len(value) > LONGEST_OPENED:
        return False
    return ATOMS.issuperset(map(type, value.values() if type(value) is dict else value))


def _has_cudnn_dropout(rnn: nn.RNNBase) -> bool:
    has_dropout = rnn.training and rnn.dropout > 0 and rnn.num_layers > 1
    return has_dropout and cudnn.enabled and any(each.is_cuda for each in rnn.parameters())

"""Names each tensor's holder from the chain of references that leads to it, as in `model.0.cache`.

A name stops where more detail would only multiply rows: at a list, at a dictionary with many tensors, at an
optimizer, and for parameters at the outermost module.
"""

import keyword
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, replace
from types import CellType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, Literal

import numpy
import torch

from torchdebug._torch_private.module_calls import BUFFERS, CHILDREN, PARAMETERS, TABLES
from torchdebug._torch_private.storages import storages_of
from torchdebug._util.describe import is_tensor
from torchdebug._util.sizes import MIB
from torchdebug.memory.reach import ReferenceChain, Root, Search

_MOST_KEYS = 12
_MOST_NAMES = 12
_MOST_DETOURS = 2  # How many of a name's references may be off the shortest chain.
_LONGEST_NAME = 100
_COLLECTIONS = (list, tuple, set, frozenset, deque, numpy.ndarray)
_CLOSED = (*_COLLECTIONS, BaseException, torch.Tensor, FunctionType, CellType)


@dataclass(frozen=True)
class Name:
    """The name of one object on the way to a tensor, and what is needed to name the next."""

    text: str
    root: Root
    closed: bool = False
    """Whatever lies below is charged to this name."""
    module: str | None = None
    """The outermost module that this is a registered part of."""
    within: Literal["parameters", "optimizer", "optimizer state", ""] = ""
    attributes_of: Any = None
    """Set where this is a dictionary whose keys are typed as attributes of that object."""
    registry: str = ""
    """Set where this is a module's table of parameters, buffers or children: the name of that table."""

    def below(self, suffix: str, **changes: Any) -> "Name":
        if len(self.text) + len(suffix) > _LONGEST_NAME:
            return self.close()
        return Name(self.text + suffix, self.root, **changes)

    def close(self, **changes: Any) -> "Name":
        return replace(Name(self.text, self.root, closed=True), **changes)


class Namer:
    """Turns the chains of references that a `Search` found into expressions, such as `history['train']`."""

    def __init__(self, search: Search) -> None:
        self._aliases = search.aliases
        self._names: list[dict[int, list[Name]]] = [{} for _ in range(_MOST_DETOURS + 1)]
        self._labels: dict[int, dict[int, Any]] = {}
        self._slots: dict[int, dict[str, Any]] = {}
        self._branches: Counter[int] = Counter()  # How many of each object's items lead to tensors.
        for place in search.found:
            parent = place[1]
            while not isinstance(parent, Root):
                self._branches[id(parent)] += 1
                if self._branches[id(parent)] > 1:
                    break
                parent = parent[1]

    def names(self, place: ReferenceChain, detours: int = _MOST_DETOURS) -> list[Name]:
        """Return the name of the object at the end of this chain, and then other names for it."""
        known = self._names[detours]
        unnamed = []
        link: ReferenceChain | Root = place
        while not isinstance(link, Root) and id(link) not in known:
            unnamed.append(link)
            link = link[1]
        for link in reversed(unnamed):  # From the top, as recursion would fail on a long linked list.
            names = self._names_through_parent(link, detours)
            if detours:
                for alias in self._aliases.get(id(link[0]), ()):
                    names += self._names_through_parent(alias, detours - 1)
            known[id(link)] = names if len(names) == 1 else _distinct(names)
        return known[id(place)]

    def _names_through_parent(self, place: ReferenceChain, detours: int) -> list[Name]:
        item, parent = place
        if isinstance(parent, Root):
            return [Name(parent.name, parent)]
        return [self._step(name, parent, item) for name in self.names(parent, detours)]

    def _step(self, name: Name, parent: ReferenceChain, item: Any) -> Name:
        """The name of `item`, given that of the object that refers to it."""
        holder = parent[0]
        kind = type(holder)
        if issubclass(kind, torch.optim.Optimizer) and not name.within:
            name = name.close(within="optimizer", attributes_of=holder)
            if type(item) is dict:  # Its attributes, where they are not kept in the object itself.
                return name
        if name.within == "optimizer" and name.attributes_of is not None:
            is_state = self._label(holder, item) == "state"
            return name.close(within="optimizer state" if is_state else "optimizer")
        if name.closed:
            return name
        if issubclass(kind, _CLOSED):
            return name.close()
        label = self._label(holder, item)
        if name.attributes_of is not None:
            return _attribute(name, name.attributes_of, label, item)
        if issubclass(kind, dict) and label is not None:
            is_few = type(label) is str and self._branches[id(parent)] <= _MOST_KEYS
            return name.below(f"[{label!r}]") if is_few else name.close()
        if label is None and type(item) is dict:
            return replace(name, attributes_of=holder)
        return _attribute(name, holder, label, item)

    def _label(self, holder: Any, item: Any) -> Any:
        """The key or attribute under which `holder` has `item`, or None."""
        if id(holder) not in self._labels:
            is_dict = issubclass(type(holder), dict)
            self._labels[id(holder)] = _labels_in(holder) if is_dict else self._attributes(holder)
        return self._labels[id(holder)].get(id(item))

    def _attributes(self, holder: Any) -> dict[int, Any]:
        if (kind := id(type(holder))) not in self._slots:
            self._slots[kind] = _slots_of(type(holder))
        labels: dict[int, Any] = {}
        for name, slot in self._slots[kind].items():
            with suppress(AttributeError, TypeError):  # An empty slot, or one copied from another class.
                value = slot.__get__(holder)
                labels |= _labels_in(value) if name == "__dict__" else {id(value): name}
        return labels


def _distinct(names: list[Name]) -> list[Name]:
    loops = (names[0].text + ".", names[0].text + "[")  # A way back from below, such as `child.parent`.
    distinct: dict[tuple[str, str, str], Name] = {}
    for name in names:
        if not name.text.startswith(loops):
            # Hugging Face's outputs have each value both as `out['logits']` and as `out.logits`.
            text = name.text.replace("['", ".").replace("']", "")
            distinct.setdefault((text, name.root.scope.function, name.within), name)
    return list(distinct.values())[:_MOST_NAMES]


def _attribute(name: Name, owner: Any, label: Any, item: Any) -> Name:
    """Extend `name` by the attribute `label` of `owner`. A module's own tables add no step to a name."""
    if type(label) is not str or label.startswith("__"):
        return name.close()
    if not issubclass(type(owner), torch.nn.Module):
        return name.below(f".{label}") if _is_typable(label) else name.close()
    module = name.module or name.text
    if not name.registry and label in TABLES:
        return Name(name.text, name.root, module=module, attributes_of=owner, registry=label)
    if name.registry == PARAMETERS:
        return name.close(text=module, module=module, within="parameters")
    if name.registry == BUFFERS and is_tensor(item) and sum(map(len, storages_of(item))) < MIB:
        return name.close(text=module, module=module)
    if name.registry == CHILDREN:
        return name.below(f".{label}", module=module)  # As in `named_modules()`, also for a number.
    return name.below(f".{label}" if _is_typable(label) else f"[{label!r}]")


def _is_typable(attribute: str) -> bool:
    return attribute.isidentifier() and not keyword.iskeyword(attribute)


def _labels_in(mapping: dict[Any, Any]) -> dict[int, Any]:
    # Copied in one go, as another thread may be adding to it.
    return {id(value): key for key, value in list(dict.items(mapping))}


def _slots_of(kind: type) -> dict[str, Any]:
    """The C descriptors through which an instance's attributes can be read without running its code."""
    return {
        name: slot
        for base in reversed(vars(type)["__mro__"].__get__(kind))
        for name, slot in vars(type)["__dict__"].__get__(base).items()
        if type(slot) is (GetSetDescriptorType if name == "__dict__" else MemberDescriptorType)
    }

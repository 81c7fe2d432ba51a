"""Notices changes to the items of containers that are too long to save at each step."""

from collections import UserDict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from torchdebug._torch_private.sharing import version
from torchdebug._util.sizes import KIB
from torchdebug.training.recovery.rerun.rollback.collector import StateCollector
from torchdebug.training.recovery.rerun.rollback.kinds import ATOMS, Kind, attributes_of, kind_of
from torchdebug.training.recovery.rerun.rollback.tensors import spell
from torchdebug.training.recovery.rerun.rollback.usage import LAST_ITEMS, Usage

_MOST_ITEMS = 20_000
_MOST_PARTS = 16
_DEEPEST = 2
_LARGEST_ARRAY = KIB


class LongContainers:
    """Takes a fingerprint of each item once, and not at each step. A unit keeps one for all its executions.

    So it tells whether the loop has ever changed an item, and a failed attempt is then assumed to have too.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[int, dict[int, int]]] = {}
        """By the id of a container: its length, and its items' fingerprints by their ids."""

    def note(self, collector: StateCollector) -> None:
        known = self._known
        self._known = {}
        for _, container in collector.unopened:
            if not isinstance(container, np.ndarray):
                length, prints = known.get(id(container), (0, {}))
                # The last few are saved where code changes them, as in `history[-1].append(loss)`.
                new = max(0, len(container) - length) + 2 * LAST_ITEMS
                for item in islice(reversed(_items(container)), min(new, _MOST_ITEMS)):
                    if type(item) not in ATOMS and (len(prints) < _MOST_ITEMS or id(item) in prints):
                        prints[id(item)] = _fingerprint(item, _DEEPEST)
                self._known[id(container)] = len(container), prints

    def changed(self, collector: StateCollector, unit: Usage, namespace: Mapping[str, Any]) -> Iterator[str]:
        """Yield a refusal for each container with an item that may have changed."""
        aliases = {name: namespace.get(name) for name in unit.mutated & unit.assigned}
        for label, container in collector.unopened:
            if isinstance(container, np.ndarray):
                is_saved = id(container) in collector.copied
                names = [
                    name for name, value in aliases.items() if not is_saved and _lies_in(value, container)
                ]
                unsaved = {}
            else:
                items = (item for item in _items(container) if type(item) not in ATOMS)
                unsaved = {id(item): item for item in items if id(item) not in collector.seen}
                names = [name for name, value in aliases.items() if id(value) in unsaved]
            for name in names:
                yield f"{name}, a part of {spell(label)}, is changed in place; change a copy"
            _, prints = self._known.get(id(container), (0, {}))
            if any(
                _fingerprint(unsaved[key], _DEEPEST) != prints[key] for key in unsaved.keys() & prints.keys()
            ):
                yield f"the loop changes items of {spell(label)}, which is too long to have been copied"


def _items(container: Any) -> Any:
    return dict.values(container) if isinstance(container, dict) else container


def _fingerprint(value: Any, depth: int) -> int:
    if type(value) in ATOMS:
        return hash(value)
    if isinstance(value, Tensor):
        return hash((id(value), 0 if value.is_inference() else version(value)))
    if isinstance(value, np.ndarray):
        return hash(value.tobytes()) if value.nbytes <= _LARGEST_ARRAY else id(value)
    if depth and not isinstance(value, list | tuple | set | dict) and kind_of(value) is Kind.OWNED:
        value = value.data if isinstance(value, UserDict) else attributes_of(value)
    if depth and isinstance(value, list | tuple | set | dict):
        return hash(
            (len(value), *(_fingerprint(part, depth - 1) for part in islice(_items(value), _MOST_PARTS)))
        )
    return id(value)


def _lies_in(value: object, array: np.ndarray) -> bool:
    if type(value) is Tensor and value.is_cpu and not value.is_sparse:
        return bool(0 <= value.data_ptr() - array.ctypes.data < array.nbytes)
    return isinstance(value, np.ndarray) and np.may_share_memory(value, array)

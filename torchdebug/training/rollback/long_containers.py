"""Tells whether a failed unit may have changed an item of a container that was too long to save."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from torchdebug.training.rollback.collector import StateCollector
from torchdebug.training.rollback.kinds import ATOMS, Kind, kind_of
from torchdebug.training.rollback.tensors import spell
from torchdebug.training.rollback.usage import Usage, items_of


def changed_items(collector: StateCollector, unit: Usage, namespace: Mapping[str, Any]) -> Iterator[str]:
    """Yield a refusal for `rows[i].n += 1`, `bump(rows[i])`, or `row = rows[i]` and then `row.pop("y")`."""
    values = {name: namespace.get(name) for name in unit.assigned}
    variables = {id(value): name for name, value in values.items() if type(value) not in ATOMS}
    for label, path, container in collector.unopened:
        if isinstance(container, np.ndarray):
            is_saved = id(container) in collector.copied
            names = [name for name in unit.mutated & unit.assigned if _lies_in(values[name], container)]
            changed = [] if is_saved else names
        else:
            items = container.values() if isinstance(container, dict) else container
            unsaved = [item for item in items if type(item) not in ATOMS and id(item) not in collector.seen]
            if unsaved and _may_change(items_of(path), unsaved[0], collector.usages):
                yield f"an item of {spell(label)}, which is too long to have been copied, may have changed"
            named = [(variables[id(item)], item) for item in unsaved if id(item) in variables]
            changed = [
                name
                for name, item in named
                if name in unit.mutated or _may_change(name, item, collector.usages)
            ]
        for name in changed:
            yield f"{name}, a part of {spell(label)}, is changed in place; change a copy"


def _may_change(name: str, item: object, usages: list[Usage]) -> bool:
    has_state = isinstance(item, list) or (not isinstance(item, tuple) and kind_of(item) is Kind.OWNED)
    if has_state and any(name in usage.receivers for usage in usages):
        return True
    is_passed = any(name in usage.passed for usage in usages)
    return is_passed and not isinstance(item, tuple) and any(usage.changes_arguments for usage in usages)


def _lies_in(value: object, array: np.ndarray) -> bool:
    if type(value) is Tensor and value.is_cpu and not value.is_sparse:
        return bool(0 <= value.data_ptr() - array.ctypes.data < array.nbytes)
    return isinstance(value, np.ndarray) and np.may_share_memory(value, array)

"""Which modules hold the most saved activations, read once from the first step's graph."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import nn

from torchdebug._torch_private.autograd import top_hooks
from torchdebug._torch_private.compiler import is_compiled
from torchdebug._torch_private.graph import SavedValue, number_of, roots_of, saved_values, walk
from torchdebug._torch_private.training import Backward
from torchdebug.recompute.hooks import why_unavailable
from torchdebug.recompute.saved import lies_in_parameter, plain_storage, unpack
from torchdebug.reports.run import Activations
from torchdebug.training.events import Around, Call, Observer
from torchdebug.training.observers.node_owners import NodeOwners
from torchdebug.training.state.models import Models, ModulePath

OUTSIDE = "(outside modules)"

_SHOWN = 3
_MOST_CALLS = 50_000
_INDEX = re.compile(r"\.\d+\b")


class ActivationSurvey(Observer):
    """Notes which module made each node in the first forward, and reads the graph before its backward."""

    wants_submodules = True

    def __init__(self, models: Models) -> None:
        self._models = models
        self._largest: tuple[Activations, ...] = ()
        self._owners: NodeOwners[ModulePath] = NodeOwners()
        self._is_readable = True

    def around_call(self, call: Call) -> Around:
        if not (self.wants_submodules and call.is_training):
            return None
        path = self._models.path_of(call.module)
        if path is None:
            return None
        if len(self._owners.calls) >= _MOST_CALLS or _hides_activations(call.module):
            self._is_readable = False
        return self._owners.running(path) if self._is_readable else None

    def before_backward(self, backward: Backward) -> None:
        if backward.accumulates and self.wants_submodules:
            self._largest = self._read(backward.roots)
            self.wants_submodules = False
            self._owners = NodeOwners()

    def report_fields(self) -> dict[str, Any]:
        return {"activations": self._largest}

    def _read(self, roots: Iterable[Any]) -> tuple[Activations, ...]:
        """Return the modules that save the most without checkpointing. Repeated layers are one entry."""
        if not self._is_readable:
            return ()
        seen: set[int] = set()
        sizes: Counter[str] = Counter()
        numbered = [(number_of(node), node) for node in walk(roots_of(roots))]
        for number, node in sorted(numbered, key=lambda pair: pair[0] or 0):
            if number is None:
                continue
            place = self._owners.owner_of(number)
            name = OUTSIDE if place is None else self._models.name_of(place)
            for key, size in chain.from_iterable(map(_storages, saved_values(node))):
                if size and key not in seen:
                    seen.add(key)
                    sizes[name] += size
        alike = defaultdict(list)
        for name, size in sizes.items():
            alike[_INDEX.sub(".*", name, count=1), size].append(name)
        groups = [Activations(names[0], len(names), size * len(names)) for (_, size), names in alike.items()]
        return tuple(sorted(groups, key=lambda group: -group.nbytes)[:_SHOWN])


def _hides_activations(module: nn.Module) -> bool:
    """Return whether the graph will not show what this call saves."""
    # Reading what another library's hooks hold could make them run the model again.
    hooks = None if why_unavailable() else top_hooks()
    return is_compiled(module) or (hooks is not None and hooks[1] is not unpack)


def _storages(value: SavedValue) -> list[tuple[int, int]]:
    """Return the id and the bytes of each storage that a saved value keeps alive, or stands for."""
    if value.packed is not None:
        return [value.packed.stands_for()]
    storages = [plain_storage(tensor) for tensor in value.held if not lies_in_parameter(tensor)]
    return [(id(storage), storage.nbytes()) for storage in storages if storage is not None]

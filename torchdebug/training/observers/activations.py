"""Which modules hold the most saved activations, read once from the first step's graph."""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import nn

from torchdebug._introspect.module_paths import ROOT
from torchdebug._torch_private.autograd import top_hooks
from torchdebug._torch_private.compiler import is_compiled
from torchdebug._torch_private.graph import SavedValue, roots_of, saved_values, walk
from torchdebug._torch_private.sequence import next_number, number_of
from torchdebug._torch_private.training import Backward
from torchdebug.recompute.hooks import why_unavailable
from torchdebug.recompute.saved import lies_in_parameter, plain_storage, unpack
from torchdebug.reports.run import Activations
from torchdebug.training.events import Around, Call, Observer
from torchdebug.training.state.models import Models, ModulePath

OUTSIDE = "(outside modules)"

_SHOWN = 3
_MOST_CALLS = 100_000
_INDEX = re.compile(r"\.\d+\b")


class ActivationSurvey(Observer):
    """Notes which module made each node in the first forward, and reads the graph before its backward."""

    wants_submodules = True

    def __init__(self, models: Models) -> None:
        self._models = models
        self._largest: tuple[Activations, ...] = ()
        self._numbers = [0]
        self._owners = [OUTSIDE]
        """From each node number on, the module that was running."""
        self._is_readable = True

    def around_call(self, call: Call) -> Around:
        if not (self.wants_submodules and call.is_training):
            return None
        path = self._models.path_of(call.module)
        return None if path is None else self._running(call.module, path)

    def before_backward(self, backward: Backward) -> None:
        if backward.accumulates and self.wants_submodules:
            self._largest = self._read(backward.roots)
            self.wants_submodules = False
            self._numbers = [0]
            self._owners = [OUTSIDE]

    def report_fields(self) -> dict[str, Any]:
        return {"activations": self._largest}

    @contextmanager
    def _running(self, module: nn.Module, place: ModulePath) -> Iterator[None]:
        self._is_readable &= not is_compiled(module)
        # Reading what another library's hooks hold could make them run the model again.
        hooks = None if why_unavailable() else top_hooks()
        if hooks is not None and hooks[1] is not unpack:
            self._is_readable = False
        caller = self._owners[-1]
        self._mark(place.model if place.path == ROOT else f"{place.model}.{place.path}")
        try:
            yield
        finally:
            self._mark(caller)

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
            path = self._owners[bisect.bisect_right(self._numbers, number) - 1]
            for key, size in chain.from_iterable(map(_storages, saved_values(node))):
                if size and key not in seen:
                    seen.add(key)
                    sizes[path] += size
        alike = defaultdict(list)
        for path, size in sizes.items():
            alike[_INDEX.sub(".*", path, count=1), size].append(path)
        groups = [Activations(paths[0], len(paths), size * len(paths)) for (_, size), paths in alike.items()]
        return tuple(sorted(groups, key=lambda group: -group.nbytes)[:_SHOWN])

    def _mark(self, path: str) -> None:
        if len(self._numbers) > _MOST_CALLS:
            self._is_readable = False
        else:
            self._numbers.append(next_number())
            self._owners.append(path)


def _storages(value: SavedValue) -> list[tuple[int, int]]:
    """Return the id and the bytes of each storage that a saved value keeps alive, or stands for."""
    if value.packed is not None:
        return [value.packed.stands_for()]
    storages = [plain_storage(tensor) for tensor in value.held if not lies_in_parameter(tensor)]
    return [(id(storage), storage.nbytes()) for storage in storages if storage is not None]

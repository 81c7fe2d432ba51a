"""How to undo each change that a unit may make. A `StateCollector` fills it in beforehand."""

import operator
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from torchdebug._torch_private.training import batches_yielded
from torchdebug.training.recovery.rerun.rollback.containers import Undo, has_only_grown, refill_dict
from torchdebug.training.recovery.rerun.rollback.gradients import Gradients
from torchdebug.training.recovery.rerun.rollback.injected_faults import Triggers
from torchdebug.training.recovery.rerun.rollback.randomness import Randomness
from torchdebug.training.recovery.rerun.rollback.tensors import Label, Tensors, spell

# The contents of a larger table would take too long to compare at each step.
_MOST_CELLS = 10_000


class Unrestorable(NamedTuple):
    """An iterator, a queue or the like."""

    label: Label
    name: str
    value: object
    progress: int | None
    is_too_large: bool = False
    """It is data that the code changes in place, and that would take too long to copy at each step."""


class Journal:
    """Each piece of state that a unit can reach, with a way to restore it or to tell that it has changed."""

    def __init__(self) -> None:
        self.tensors = Tensors()
        self.gradients = Gradients()
        self.randomness = Randomness()
        self._is_grad_enabled = torch.is_grad_enabled()
        self.undo: list[tuple[str, Undo]] = []
        """Each with the last name on the way to what it restores."""
        self.tables: list[tuple[dict[str, Any], dict[str, Any]]] = []
        """Attribute dicts, each with its copy."""
        self.logs: list[tuple[Label, Any, int, tuple[int, ...]]] = []
        """Long containers that were not copied, each with its length and its ends."""
        self.unrestorable: dict[int, Unrestorable] = {}
        self.cudnn_dropouts: list[Label] = []
        """Recurrent layers that keep their dropout's state in cuDNN, where nothing can restore it."""
        self.watched: list[tuple[Label, str, Callable[[], bool]]] = []
        """State inside libraries' objects, each with its last name and a test for a change."""

    def why_not_restorable(self, exempt: Triggers) -> Iterator[str]:
        for label, name, value, before, is_too_large in self.unrestorable.values():
            if name not in exempt.names and is_too_large:
                yield f"{spell(label)} may have changed, and is too large to copy at each step"
            elif name not in exempt.names and (before is None or progress_of(value) != before):
                verb = "may have" if before is None else "has"
                yield f"{spell(label)} {verb} moved on, and cannot be rewound"
        for label, name, has_changed in self.watched:
            if name not in exempt.names and has_changed():
                yield f"{spell(label)} has changed, and a library's state cannot be rewound"
        for label, container, size, ends in self.logs:
            if not has_only_grown(container, size, ends):
                yield f"{spell(label)} is too long to have been copied, and was changed under another name"
        yield from self.tensors.why_not_restorable()

    def restore(self, exempt: Triggers) -> None:
        torch.set_grad_enabled(self._is_grad_enabled)
        self.randomness.restore()
        for table, saved in reversed(self.tables):
            kept = exempt.names if id(table) in exempt.tables else ()
            refill_dict(table, saved | {name: table[name] for name in kept if name in table})
        for name, undo in reversed(self.undo):
            if name not in exempt.names:
                undo()
        self.tensors.restore()


def progress_of(value: Any) -> int | None:
    """A number that changes when `value` moves on, if there is one."""
    if (yielded := batches_yielded(value)) is not None:
        return yielded
    if hasattr(type(value), "to_numpy"):  # A pandas table.
        with suppress(Exception):
            if value.size <= _MOST_CELLS:
                return hash(pickle.dumps(value.to_numpy()))
    return None if (left := operator.length_hint(value, -1)) < 0 else left

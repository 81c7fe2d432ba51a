"""How to undo each change that a unit may make. `Reach` fills it in before the unit runs."""

import operator
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torchdebug._torch_private.training import batches_yielded
from torchdebug.training.rollback.containers import Undo, refill_dict
from torchdebug.training.rollback.randomness import Randomness
from torchdebug.training.rollback.tensors import Label, Tensors, spell


class Unrestorable(NamedTuple):
    """An iterator, a queue or the like."""

    label: Label
    name: str
    value: object
    progress: int | None


class Journal:
    def __init__(self) -> None:
        self.tensors, self.randomness = Tensors(), Randomness()
        self.undo: list[tuple[str, Undo]] = []
        """Each with the last name on the way to what it restores."""
        self.tables: list[tuple[dict[str, Any], dict[str, Any]]] = []
        """Attribute dicts, each with its copy."""
        self.unrestorable: dict[int, Unrestorable] = {}

    def obstacles(self, exempt: Collection[str]) -> Iterator[str]:
        for label, name, value, before in self.unrestorable.values():
            if name not in exempt and (before is None or progress_of(value) != before):
                yield f"{spell(label)} {'may have' if before is None else 'has'} moved on, and cannot be rewound"
        yield from self.tensors.obstacles()

    def restore(self, exempt: Collection[str]) -> None:
        """What goes by a name in `exempt` stays as it is."""
        self.randomness.restore()
        for table, saved in reversed(self.tables):
            refill_dict(table, saved | {name: table[name] for name in exempt if name in table})
        for name, undo in reversed(self.undo):
            if name not in exempt:
                undo()
        self.tensors.restore()


def progress_of(value: Any) -> int | None:
    """A number that changes when `value` moves on, if there is one."""
    if (yielded := batches_yielded(value)) is not None:
        return yielded
    return None if (left := operator.length_hint(value, -1)) < 0 else left

"""Records which module's call made each autograd node.

Autograd numbers its nodes in the order in which it makes them. So it is enough to note the next number
whenever a call starts or ends: no hook on a node is needed, and no graph is kept alive.
"""

import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from torchdebug._torch_private.graph import next_number

_Owner = TypeVar("_Owner")


@dataclass
class OwnerCall(Generic[_Owner]):
    owner: _Owner
    nodes: range = range(0)
    """The numbers of the nodes that it and the calls inside it made. Empty until it returns."""


class NodeOwners(Generic[_Owner]):
    """The module calls of a forward. An *owner* stands for a module: its name, say, or a weak reference."""

    def __init__(self) -> None:
        self.calls: list[OwnerCall[_Owner]] = []
        """In the order in which they started."""
        # From the node `_starts[i]` on, `_owners[i]` was the innermost module.
        self._starts = [0]
        self._owners: list[_Owner | None] = [None]

    @contextmanager
    def running(self, owner: _Owner) -> Iterator[None]:
        """Give `owner` the nodes that are made inside the block."""
        caller = self._owners[-1]
        call = OwnerCall(owner)
        self.calls.append(call)
        start = next_number()
        self._switch_to(owner)
        try:
            yield
            call.nodes = range(start, next_number())
        finally:
            self._switch_to(caller)

    def owner_of(self, number: int | None) -> _Owner | None:
        """Return the innermost module whose call made the node with this number, if any did."""
        if number is None:
            return None
        return self._owners[bisect.bisect_right(self._starts, number) - 1]

    def _switch_to(self, owner: _Owner | None) -> None:
        # Each thread counts for itself, and a GPU's backward thread may call modules. Keep the list sorted.
        self._starts.append(max(next_number(), self._starts[-1]))
        self._owners.append(owner)

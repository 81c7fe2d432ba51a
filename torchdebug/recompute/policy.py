"""The base class of what decides which of a checkpoint scope's results are kept for backward."""

from collections import Counter
from typing import Any

from torch import Tensor, UntypedStorage

from torchdebug.recompute.recipes import Operation, OutputPosition
from torchdebug.recompute.saved import Slot


class Policy:
    """Receives a scope's events from the recorder, and decides which results to keep for backward.

    This base class keeps none, which takes the least memory.
    """

    def __init__(self) -> None:
        self.spared = 0
        """Bytes that plain autograd would hold and the scopes do not, since the owner last set it to 0."""
        self.hidden_products: Counter[int] = Counter()
        """For each call of a custom `Function`, where nothing can be recorded, its matrix products."""

    def before(self, operation: Operation | None) -> None:
        """An operation is about to run; None stands for one that is not recorded."""

    def made(self, operation: Operation, position: OutputPosition, slot: Slot, tensor: Tensor) -> None:
        """`operation` has made or overwritten `tensor`, whose storage `slot` follows."""

    def returned(self, result: Any) -> None:
        """Any operation, a view too, gave `result` to its caller."""

    def saved(self, slot: Slot, storage: UntypedStorage) -> None:
        """Autograd needs `slot`, which is recomputed unless the policy keeps it."""

    def cut(self) -> None:
        """A segment has ended."""

    def closed(self, outputs: int, dropped: int) -> None:
        """The scope has ended: `outputs` bytes of what it made live on, and `dropped` bytes need not."""
        self.spared += dropped

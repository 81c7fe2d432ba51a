"""The statistics of each layer at the sampled steps."""

from dataclasses import dataclass, field
from typing import Any

from torchdebug.watched.statistics import OutputStatistics

# Four steps for each power of ten, as most faults show at the start.
_SAMPLED_STEPS = frozenset(first * 10**power for power in range(10) for first in (1, 2, 3, 5))
_MOST_EXTRA_STEPS = 4


@dataclass
class LayerRecord:
    """One layer in one step. A figure that was not seen is None."""

    model: str
    path: str
    name: str
    type: str
    has_weights: bool
    has_matrix: bool
    """Whether it trains a weight of two or more dimensions, unlike a normalisation."""
    output: OutputStatistics | None = None
    largest_input: float | None = None
    """Known only for a layer whose output is float16."""
    grad_norm: float | None = None
    update_ratio: float | None = None


@dataclass
class LayerSample:
    """One step. Its records are filled in as the device delivers the figures."""

    step: int
    layers: list[LayerRecord] = field(default_factory=list)
    """In the order in which they returned."""
    loss: float | None = None
    """Of the batch whose outputs were measured last."""


class LayerHistory:
    """Decides which steps are sampled, and keeps the samples."""

    def __init__(self) -> None:
        self.samples: list[LayerSample] = []
        self.rows: tuple[dict[str, Any], ...] = ()
        """The same, as the report has them."""
        self.latest_forward: LayerSample | None = None
        """The newest sample whose outputs have arrived. Its step may not be over."""
        self._extra_steps: set[int] = set()

    def is_due(self, step: int) -> bool:
        return step in _SAMPLED_STEPS or step in self._extra_steps

    def ask_for(self, step: int) -> None:
        """Have a step sampled on a suspicion. A run grants only a few such requests."""
        if len(self._extra_steps) < _MOST_EXTRA_STEPS:
            self._extra_steps.add(step)

    def add(self, sample: LayerSample) -> None:
        self.samples.append(sample)
        self.rows += tuple(_row(sample.step, layer) for layer in sample.layers)

    def forget_after(self, step: int) -> None:
        self.samples = [sample for sample in self.samples if sample.step <= step]
        self.rows = tuple(row for row in self.rows if row["step"] <= step)
        self.latest_forward = None


def _row(step: int, layer: LayerRecord) -> dict[str, Any]:
    row: dict[str, Any] = {"step": step, "module": layer.path, "name": layer.name, "type": layer.type}
    for statistic in ("std", "largest", "batch_std", "dead"):
        row[statistic] = None if layer.output is None else getattr(layer.output, statistic)
    return row | {"grad_norm": layer.grad_norm, "update_ratio": layer.update_ratio}

"""What is known about a tensor, as plain data. Needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Values:
    """The range of a tensor's values, and how many are not finite."""

    low: float | None
    high: float | None
    """The least and greatest finite values; None where there are none."""
    nans: int
    infinities: int
    sampled: bool = False
    """Only part of a very large tensor was read."""

    @property
    def has_non_finite(self) -> bool:
        return self.nans > 0 or self.infinities > 0

    def __str__(self) -> str:
        pieces = [] if self.low is None or self.high is None else [_range(self.low, self.high)]
        if self.nans:
            pieces.append(f"{self.nans:,} NaN")
        if self.infinities:
            pieces.append(f"{self.infinities:,} inf")
        return ", ".join(pieces) + (" (sampled)" if self.sampled else "")


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    shape: tuple[int | None, ...]
    """None stands for a ragged dimension of a nested tensor."""
    device: str
    nbytes: int
    layout: str = "strided"
    requires_grad: bool = False
    grad_fn: str | None = None
    values: Values | None = None

    def __str__(self) -> str:
        """`float32[4, 512] cuda:0`."""
        shape = ", ".join("*" if size is None else str(size) for size in self.shape)
        text = f"{self.dtype}[{shape}] {self.device}"
        return text if self.layout == "strided" else f"{text} {self.layout}"


def _range(low: float, high: float) -> str:
    first, last = (str(number) if isinstance(number, int) else f"{number:.4g}" for number in (low, high))
    return first if low == high else f"{first} to {last}"

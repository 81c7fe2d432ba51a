"""A histogram and a heat map of one tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchdebug.reports.parts import Heading, Part, Preformatted, Report, Text

_TEXT_ROWS = 10
_TEXT_WIDTH = 40


@dataclass(frozen=True, eq=False)
class TensorPlot(Report):
    """Displays as a picture. As text it is a histogram of bars."""

    title: str
    sample: NDArray[np.float64] = field(repr=False)
    """Finite values, spread evenly over the tensor."""
    grid: NDArray[np.float64] | None = field(repr=False)
    """What the heat map shows; None for a tensor with fewer than two dimensions."""
    grid_shape: tuple[int, int]
    """The rows and columns that `grid` stands for."""
    grid_title: str

    def parts(self) -> Sequence[Part]:
        if not self.sample.size:
            return [Heading(self.title), Text("It has no finite values.")]
        counts, edges = self._histogram(_TEXT_ROWS)
        widths = np.ceil(counts / counts.max() * _TEXT_WIDTH).astype(int).tolist()
        lines = [
            f"{low:>10.3g} to {high:<10.3g} {'#' * width}".rstrip()
            for width, low, high in zip(widths, edges, edges[1:], strict=False)
        ]
        return [Heading(self.title), Preformatted("\n".join(lines))]

    def _repr_html_(self) -> Any:
        """Offer no HTML, so that a front end picks the picture."""

    def _repr_png_(self) -> bytes:
        return self.png()

    def png(self) -> bytes:
        import matplotlib

        from torchdebug.reports.figures import BLUE, new_figure, to_png

        with new_figure(4.5 if self.grid is None else 8, 2.8) as figure:
            figure.suptitle(self.title, x=0.01, ha="left", fontsize=10)
            axes = figure.subplots(1, 1 if self.grid is None else 2, squeeze=False)[0]
            axes[0].stairs(*self._histogram(50), fill=True, color=BLUE)
            axes[0].set_title("Histogram" if self.sample.size else "No finite values")
            if self.grid is not None:
                rows, columns = self.grid_shape
                image = axes[1].imshow(
                    np.ma.masked_invalid(self.grid),
                    cmap=matplotlib.colormaps["viridis"].with_extremes(bad="red"),
                    aspect="auto",
                    interpolation="nearest",
                    extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
                )
                legend = "" if np.isfinite(self.grid).all() else " (red: NaN or inf)"
                axes[1].set_title(self.grid_title + legend)
                axes[1].locator_params(integer=True, nbins=6, min_n_ticks=1)
                figure.colorbar(image)
        return to_png(figure)

    def _histogram(self, bins: int) -> tuple[NDArray[Any], NDArray[Any]]:
        low, high = (self.sample.min(), self.sample.max()) if self.sample.size else (0.0, 1.0)
        # numpy refuses bins narrower than the spacing of floats.
        margin = max(abs(high), 1) / 2 if high - low <= abs(high) * 1e-12 else 0
        return np.histogram(self.sample, bins, range=(low - margin, high + margin))

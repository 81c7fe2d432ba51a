"""What all figures share. None goes through pyplot, so the user's current figure and style are left alone."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import matplotlib.style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

Item = TypeVar("Item")

BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
RED = "#d55e00"
PURPLE = "#9467bd"
GREY = "#8a8a8a"

_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,
}


def grouped(items: Sequence[Item], most: int) -> list[Sequence[Item]]:
    """Split `items` into at most `most` runs of neighbours."""
    size = max(1, math.ceil(len(items) / most))
    return [items[start : start + size] for start in range(0, len(items), size)]


@contextmanager
def new_figure(width: float, height: float) -> Iterator[Figure]:
    """A figure to draw on inside the block. It is opaque, so that it reads on a dark theme too."""
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(width, height), dpi=100, facecolor="white", layout="constrained")
        FigureCanvasAgg(figure)
        yield figure


def to_png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]):  # Ticks are only made now.
        figure.savefig(stream, format="png")
    return stream.getvalue()

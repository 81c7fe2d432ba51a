"""The error of each paired layer by depth, against what rounding explains."""

import math

from torchdebug._util.text import printable
from torchdebug.reports.diff import DiffReport
from torchdebug.reports.figures import BLUE, GREY, ORANGE, RED, new_figure, to_png

_FLOOR = 1e-9
_CEILING = 1e2
_MOST_LABELS = 4
_LONGEST_LABEL = 40


def draw_diff(report: DiffReport) -> bytes:
    pairs = report.pairs
    depths = range(1, len(pairs) + 1)
    with new_figure(7, 2.5) as figure:
        axes = figure.subplots()
        tolerances = [pair.tolerance for pair in pairs]
        axes.fill_between(
            depths, _FLOOR, tolerances, step="mid", color=GREY, alpha=0.15, lw=0, label="rounding"
        )
        axes.plot(
            depths, [_height(pair.error) for pair in pairs], "o", ms=3.5, color=BLUE, label="in the layer"
        )
        before = [_height(pair.input_error or None) for pair in pairs]
        axes.plot(depths, before, "x", ms=4, color=ORANGE, label="just before it")
        names = [pair.layer for pair in pairs]
        marked = [each for each in report.differences if each.layer in names]
        for number, difference in enumerate(marked):
            depth = names.index(difference.layer) + 1
            point = (depth, _height(difference.error or 0.0))
            axes.plot(*point, "o", ms=9, mfc="none", color=RED)
            if number < _MOST_LABELS:
                side = "right" if depth > len(pairs) / 2 else "left"
                label = printable(difference.layer)[-_LONGEST_LABEL:]
                rise = 19 if number % 2 else 8  # Neighbours would overlap at one height.
                axes.annotate(label, point, (0, rise), textcoords="offset points", ha=side, color=RED)
        axes.set(yscale="log", ylim=(_FLOOR / 3, _CEILING * 300), xlabel="layer, in the order of calls")
        axes.set_yticks([_FLOOR, 1e-6, 1e-3, 1], ["0", "1e-6", "1e-3", "1"])
        axes.minorticks_off()
        axes.locator_params(axis="x", integer=True)
        axes.set_title("Relative error")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=3)
    return to_png(figure)


def _height(error: float | None) -> float:
    """Bring zero and infinity onto the logarithmic axis. NaN is not drawn."""
    return math.nan if error is None else min(max(error, _FLOOR), _CEILING)

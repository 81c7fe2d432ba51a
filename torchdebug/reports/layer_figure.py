"""Heat maps of `report.layers`: one for each statistic, with the layers going down and the steps across."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import SubFigure

from torchdebug._util.text import printable
from torchdebug.reports.figures import RED, grouped

_Row = dict[str, Any]
_Grid = np.ndarray[Any, Any]

_TITLES = {
    "grad_norm": "Gradient norm",
    "update_ratio": "Update / weights",
    "std": "Output's std",
    "dead": "Dead units",
}
_UNKNOWN = "0.93"
_LEAST_DECADES = 4
_UPDATE_DECADES = (-7, 1)
_ROWS_PER_LABEL = 4
_MOST_STEP_LABELS = 6
_LONGEST_NAME = 30
# Stands for zero, which a log scale cannot show.
_TINY = 1e-300


def draw_layers(figure: SubFigure, rows: Sequence[_Row], *, most_rows: int) -> None:
    """Draw at most `most_rows` rows. Where neighbouring layers share one, it shows the most unusual."""
    steps = sorted({row["step"] for row in rows})
    names = _names_to_show(rows)
    grids = {key: _grid(rows, key, names, steps) for key in _TITLES}
    grids = {key: grid for key, grid in grids.items() if key == "grad_norm" or not np.isnan(grid).all()}
    groups = grouped(range(len(names)), most_rows)
    panels = figure.subplots(1, len(grids), sharey=True, squeeze=False)[0]
    for axes, (key, grid) in zip(panels, grids.items(), strict=True):
        _draw_map(axes, key, _most_unusual(grid, groups, key))
        every = math.ceil(len(steps) / _MOST_STEP_LABELS)
        columns = range(len(steps))[::every]
        axes.set_xticks(columns, [_short_number(steps[column]) for column in columns], size=8)
        axes.tick_params(length=0)
    labelled = range(len(groups))[:: math.ceil(len(groups) * _ROWS_PER_LABEL / most_rows)]
    labels = _short_names(names)
    panels[0].set_yticks(labelled, [labels[groups[row][0]] for row in labelled], size=7.5)
    caption = "Layers in the order of their calls, at sampled steps."
    if len(groups) < len(names):
        caption += f" Each row shows the most unusual of {len(groups[0])} of the {len(names):,} layers."
    if any(np.isinf(grid).any() for grid in grids.values()):
        caption += " Red is NaN or infinite."
    figure.supxlabel(caption, size=8, color="0.35")


def _names_to_show(rows: Sequence[_Row]) -> list[str]:
    """Return the layers that are trained. The others would be stripes in every map but one."""
    names = list(dict.fromkeys(row["name"] for row in rows))
    trained = {row["name"] for row in rows if row["grad_norm"] is not None}
    return [name for name in names if name in trained] or names


def _grid(rows: Sequence[_Row], key: str, names: list[str], steps: list[int]) -> _Grid:
    """Return the values by layer and step. NaN stands for unknown, and infinity for not finite."""
    indices = {name: index for index, name in enumerate(names)}
    columns = {step: column for column, step in enumerate(steps)}
    grid = np.full((len(names), len(steps)), np.nan)
    index = 0
    for row in rows:
        index = indices.get(row["name"], index)
        # A ReLU has no row, so its dead units go to the layer before it.
        if row[key] is not None and (row["name"] in indices or key == "dead"):
            grid[index, columns[row["step"]]] = row[key] if math.isfinite(row[key]) else np.inf
    return grid


def _most_unusual(grid: _Grid, groups: list[Sequence[int]], key: str) -> _Grid:
    """Keep from each group the highest dead share, or the value that is furthest from the median."""
    if key == "dead":
        oddness = grid
    else:
        logs = np.log10(np.maximum(grid, _TINY))
        finite = logs[np.isfinite(logs)]
        oddness = abs(logs - (np.median(finite) if finite.size else 0))
    oddness = np.nan_to_num(oddness, nan=-1)
    columns = np.arange(grid.shape[1])
    return np.array([grid[group[0] + oddness[list(group)].argmax(0), columns] for group in groups])


def _draw_map(axes: Axes, key: str, grid: _Grid) -> None:
    scale, ticks, labels = _scale(key, grid)
    palette = matplotlib.colormaps["Purples" if key == "dead" else "viridis"].with_extremes(bad=_UNKNOWN)
    style: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest"}
    image = axes.imshow(np.clip(grid, scale.vmin, scale.vmax), cmap=palette, norm=scale, **style)
    if np.isinf(grid).any():
        overlay = np.zeros((*grid.shape, 4))
        overlay[np.isinf(grid)] = matplotlib.colors.to_rgba(RED)
        axes.imshow(overlay, **style)
    axes.set_title(_TITLES[key])
    axes.spines[:].set_visible(False)
    bar = axes.figure.colorbar(image, ax=axes, pad=0.02, aspect=25)
    bar.set_ticks(ticks, labels=labels, size=7.5)
    bar.minorticks_off()
    bar.ax.spines[:].set_visible(False)


def _scale(key: str, grid: _Grid) -> tuple[Normalize, list[float], list[str]]:
    """Return a colour scale, its ticks and their labels. It is wide enough for a healthy map to look calm."""
    if key == "dead":
        return Normalize(0, 1), [0, 0.5, 1], ["0", "50%", "100%"]
    low, high = _UPDATE_DECADES
    positive = grid[np.isfinite(grid) & (grid > 0)]
    if key != "update_ratio" and positive.size:
        low = math.floor(math.log10(positive.min()))
        high = math.ceil(math.log10(positive.max()))
        missing = max(0, _LEAST_DECADES - (high - low))
        low -= math.ceil(missing / 2)
        high += missing // 2
    powers = range(high, low - 1, -math.ceil((high - low) / _LEAST_DECADES))
    labels = [f"{10.0**power:g}" if abs(power) < 3 else f"1e{power}" for power in powers]
    return LogNorm(10.0**low, 10.0**high), [10.0**power for power in powers], labels


def _short_number(step: int) -> str:
    return f"{step // 1000}k" if step % 1000 == 0 else str(step)


def _short_names(names: list[str]) -> list[str]:
    """Shorten long names by the words that all of them have, and then in the middle, to keep the numbers."""
    paths = [printable(name).split(".") for name in names]
    if len(names) > 1 and max(map(len, names)) > _LONGEST_NAME:
        shared = set.intersection(*map(set, paths))
        paths = [[part for part in path if part.isdigit() or part not in shared] for path in paths]
    half = _LONGEST_NAME // 2 - 1
    joined = [".".join(path) for path in paths]
    return [name if len(name) <= _LONGEST_NAME else f"{name[:half]}...{name[-half:]}" for name in joined]

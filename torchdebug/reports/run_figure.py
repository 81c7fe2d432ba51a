"""The picture of a run.

On the left are memory and loss over the steps. On the right is one step: its memory by kind, and below that
either its time by phase or the checkpoint modes compared. Heat maps of the layers go underneath.

When something is wrong with learning, the loss and the heat maps come first, and memory gets one low row.
"""

import math
from collections import Counter
from itertools import accumulate, takewhile
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from torchdebug._util.sizes import format_size, unit_for
from torchdebug.reports.figures import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, grouped, new_figure
from torchdebug.reports.layer_figure import draw_layers
from torchdebug.reports.run import RunReport
from torchdebug.reports.run_summary import exceeds_peak, includes_host
from torchdebug.reports.timeline import KINDS, Timeline, in_words

_MOST_POINTS = 400
_MOST_MARKS = 30
_MOST_DOTS = 40
# A line that is higher than this many times the rest would flatten it.
_FAR = 4
_EXPLODED = 100
_WIDTH = 9.6

_KIND_COLOURS = BLUE, "#56b4e9", "#c4c4c4", GREEN, ORANGE, "#cc79a7"
_TIME_COLOURS = {
    "waiting for data": PURPLE,
    "forward": "0.35",
    "backward": "0.5",
    "update": "0.35",
    "other": "0.65",
}
_WIDTHS = {"forward": 3, "loss": 1.3, "backward": 4, "update": 1.7}
_LONGEST_PLACE = 58
_LEAST_SHARE = 0.001


def draw_run(report: RunReport) -> Figure:
    if _is_about_learning(report):
        with new_figure(_WIDTH, 7.4) as figure:
            loss, layers, memory = _rows_of(figure, 1.8, 3.8, 1.8)
            _draw_learning(loss, report)
            draw_layers(layers, report.layers, most_rows=100)
            _draw_memory_in_a_row(memory, report)
    elif report.layers:
        with new_figure(_WIDTH, 7.8) as figure:
            memory, layers = _rows_of(figure, 5.3, 2.5)
            _draw_memory_in_full(memory, report)
            draw_layers(layers, report.layers, most_rows=50)
    else:
        with new_figure(_WIDTH, 5.2) as figure:
            _draw_memory_in_full(figure, report)
    return figure


def _rows_of(figure: Figure, *heights: float) -> list[SubFigure]:
    grid = figure.add_gridspec(len(heights), 1, height_ratios=heights)
    return [figure.add_subfigure(grid[row]) for row in range(len(heights))]


def _is_about_learning(report: RunReport) -> bool:
    """Return whether a finding is the run's main news. Trouble with memory keeps the picture of memory."""
    needs_memory = report.decisions or report.comparison or report.leak
    return bool(report.findings and report.layers) and not needs_memory


def _draw_memory_in_full(figure: Figure | SubFigure, report: RunReport) -> None:
    grid = figure.add_gridspec(1, 2, width_ratios=(1.1, 1))
    left = figure.add_subfigure(grid[0])
    right = figure.add_subfigure(grid[1])
    _draw_steps(left, report)
    upper, lower = right.subplots(2, height_ratios=(1.6 if report.comparison else 12, 1))
    _draw_timeline(upper, report)
    if report.comparison:
        _draw_comparison(lower, report)
    else:
        _draw_times(lower, report)


def _draw_learning(figure: SubFigure, report: RunReport) -> None:
    loss, norm = figure.subplots(1, 2, width_ratios=(1.6, 1))
    _draw_curve(loss, report, "loss")
    _mark_events(loss, report)
    _draw_curve(norm, report, "grad_norm")
    for axes, title in ((loss, "Loss"), (norm, "Norm of all gradients")):
        axes.set_title(title)
        _label_steps(axes, report)
    loss.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=3, fontsize=8, borderaxespad=0)


def _draw_memory_in_a_row(figure: SubFigure, report: RunReport) -> None:
    row = figure.subplots(1, 2 if report.device == "cpu" else 1, squeeze=False)[0]
    _draw_memory(row[0], row[-1], report)
    for axes in row:
        _label_steps(axes, report)
    figure.legend(loc="outside right center", fontsize=8)


def _draw_steps(figure: SubFigure, report: RunReport) -> None:
    heights = {"tensors": 3.0}
    if report.device == "cpu":  # The resident size dwarfs the tensors, so it gets axes of its own.
        heights["reserve"] = 0.8
    if any(record.loss is not None for record in report.history):
        heights["loss"] = 1.4
    grid = figure.subplots(len(heights), sharex=True, height_ratios=[*heights.values()], squeeze=False)
    panels = dict(zip(heights, grid.flat, strict=True))
    _draw_memory(panels["tensors"], panels.get("reserve", panels["tensors"]), report)
    if "loss" in panels:
        _draw_curve(panels["loss"], report, "loss")
        panels["loss"].set_ylabel("loss")
    _mark_events(panels.get("loss", panels["tensors"]), report)
    _label_steps(grid.flat[-1], report)
    figure.legend(loc="outside lower center", ncols=4, columnspacing=1, fontsize=8)


def _label_steps(axes: Axes, report: RunReport) -> None:
    marked = [each.step for each in report.decisions] + [each.step for each in report.findings]
    last = max([report.steps, 1, *marked])
    axes.set(xlabel="step", xlim=(-0.03 * last, 1.03 * last))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def _draw_memory(tensors: Axes, reserve: Axes, report: RunReport) -> None:
    """Draw allocated memory on `tensors` and reserved memory on `reserve`, which may be the same axes."""
    is_shared = tensors is reserve
    top = max(report.peak, report.reserved if is_shared else 0, 1)
    plain = report.plain_peak if exceeds_peak(report.plain_peak or 0, report) else None
    top = max(top, min(plain or 0, 2 * _FAR * top))
    ceiling = report.limit or report.capacity
    if ceiling <= _FAR * top:
        top = max(top, ceiling)
    unit, scale = unit_for(top)
    reserve_unit, reserve_scale = (unit, scale) if is_shared else unit_for(report.reserved)
    _line(reserve, report, "reserved", reserve_scale, GREY, "reserved" if is_shared else "resident")
    _line(tensors, report, "peak", scale, ORANGE, "peak")
    _line(tensors, report, "allocated", scale, BLUE, "after the step")
    if not report.history:
        tensors.plot(1, report.peak / scale, ".", color=ORANGE, label="peak")
    if report.evaluations:
        groups = grouped(report.evaluations, _MOST_MARKS)
        shown = [max(group, key=lambda each: each.peak) for group in groups]
        steps = [each.step for each in shown]
        peaks = [each.peak / scale for each in shown]
        tensors.plot(steps, peaks, "D", color=ORANGE, ms=4, markerfacecolor="white", label="evaluation")
    if is_shared or report.limit is not None:
        name = "capacity" if report.limit is None else "limit"
        _level(tensors, f"{name} {format_size(ceiling)}", ceiling / scale, top / scale, RED, "left")
    if plain is not None:
        label = f"about {format_size(plain)} without torchdebug"
        _level(tensors, label, plain / scale, top / scale, "0.3", "right")
    _draw_resets(reserve, report, reserve_scale)
    tensors.set(title=f"Memory on {report.device}", ylabel=unit, ylim=(0, 1.14 * top / scale))
    if not is_shared:
        reserve.set_ylabel(f"process, {reserve_unit}")
        reserve.margins(y=0.3)
        reserve.ticklabel_format(axis="y", useOffset=False)


def _level(axes: Axes, label: str, height: float, top: float, colour: str, side: str) -> None:
    """Draw a named line across the axes, or only its name if it lies above them."""
    if height <= top:
        axes.axhline(height, color=colour, linestyle="--", linewidth=1)
    else:
        label = f"{label} \N{UPWARDS ARROW}"
        height = 1.06 * top
    place = (0.07 if side == "left" else 0.98), height
    text = axes.annotate(
        label, place, (0, 2), ("axes fraction", "data"), "offset points", ha=side, color=colour, size=8
    )
    text.set_bbox({"facecolor": "white", "linewidth": 0, "pad": 0})  # The other line may run through it.


def _line(axes: Axes, report: RunReport, field: str, scale: int, colour: str, label: str) -> None:
    """Plot one field of the step records, in units of `scale` bytes."""
    points = [(record.step, getattr(record, field)) for record in report.history]
    points = [(step, size) for step, size in points if size is not None]
    if not points:
        return
    points = [max(group, key=lambda point: point[1]) for group in grouped(points, _MOST_POINTS)]
    steps = [step for step, _ in points]
    sizes = [size / scale for _, size in points]
    marker = "." if len(points) <= _MOST_DOTS else ""
    axes.plot(steps, sizes, color=colour, label=label, linewidth=1.5, marker=marker)
    if report.history[-1].allocated is None and field != "reserved":  # The CPU was not being measured.
        axes.plot([steps[-1], report.steps], [sizes[-1]] * 2, color=colour, linewidth=1, linestyle=":")


def _draw_resets(axes: Axes, report: RunReport, scale: int) -> None:
    resets = [group[-1] for group in grouped(report.reset_history, _MOST_MARKS)]
    if not resets:
        return
    steps = [reset.step for reset in resets]
    before = [reset.before.reserved / scale for reset in resets]
    after = [reset.after.reserved / scale for reset in resets]
    axes.vlines(steps, after, before, color=GREEN, linewidth=1.2)
    style: dict[str, Any] = {"color": GREEN, "markersize": 4.5, "clip_on": False}
    axes.plot(steps, before, "o", markerfacecolor="white", label="before reset", **style)
    axes.plot(steps, after, "o", label="after reset", **style)


def _draw_curve(axes: Axes, report: RunReport, field: str) -> None:
    """Plot the loss or the gradient norm. One that explodes gets a log scale, and a NaN gets a band."""
    points = [(record.step, getattr(record, field)) for record in report.history]
    points = [(step, value) for step, value in points if value is not None]
    groups = grouped([(step, value) for step, value in points if math.isfinite(value)], _MOST_POINTS)
    values = [sum(value for _, value in group) / len(group) for group in groups]
    steps = [group[-1][0] for group in groups]
    axes.plot(steps, values, color="0.25", linewidth=1.2, marker="." if len(groups) < 3 else "")
    axes.set_ymargin(0.3)
    if not groups:
        axes.set_yticks([])
    elif min(values) > 0 and max(values) > _EXPLODED * values[0]:
        axes.set(yscale="log", ymargin=0.1)
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:.3g}"))
        axes.minorticks_off()
    else:
        axes.ticklabel_format(axis="y", useOffset=False, scilimits=(-3, 4))
    lost = list(takewhile(lambda point: not math.isfinite(point[1]), reversed(points)))
    if lost:
        axes.axvspan(lost[-1][0] - 0.5, lost[0][0] + 0.5, color=RED, alpha=0.15, lw=0, label="not finite")


def _mark_events(axes: Axes, report: RunReport) -> None:
    recovered = {each.step for each in report.decisions if each.retried}
    if report.resuming:  # What ran out in the last evaluation counts toward a step that never came.
        recovered.update(min(step, max(report.steps, 1)) for step in report.resuming.at_steps)
    failed = {each.step for each in report.decisions if not each.retried}
    marks = (
        (recovered - failed, "v", PURPLE, "recovered"),
        (failed, "X", RED, "out of memory"),
        ({each.step for each in report.findings}, "^", RED, "finding"),
    )
    for steps, marker, colour, label in marks:
        if steps:
            heights = [0.07 if label == "finding" else 0.93] * len(steps)
            place = axes.get_xaxis_transform()
            axes.plot(list(steps), heights, marker, color=colour, label=label, transform=place, clip_on=False)


def _draw_timeline(axes: Axes, report: RunReport) -> None:
    """Stack one step's memory by kind, and mark its peak or the request that failed."""
    timeline = report.timeline
    if timeline is None or not timeline.moments:
        axes.set_title("No step has been measured")
        axes.set_axis_off()
        return
    sizes = np.array([moment.sizes for moment in timeline.moments])
    totals = sizes.sum(axis=1)
    ceiling = report.limit or report.capacity
    at = int(totals.argmax()) if timeline.wanted is None else len(totals) - 1
    height = int(totals[at]) + (timeline.wanted or 0)
    top = max(int(totals.max()), min(height, 2 * ceiling), 1)
    if ceiling < 1.3 * top:
        top = max(top, ceiling)
    unit, scale = unit_for(top)
    edges = _draw_phases(axes, timeline)
    labels = [
        f"{kind} {format_size(size)}" if size > _LEAST_SHARE * totals[at] else kind
        for kind, size in zip(KINDS, sizes[at], strict=True)
    ]
    stack = np.vstack([sizes, sizes[-1:]]).T / scale
    axes.stackplot(edges, stack, labels=labels, colors=_KIND_COLOURS, step="post", linewidth=0)
    middle = (edges[at] + edges[at + 1]) / 2
    if timeline.wanted:
        axes.vlines(middle, totals[at] / scale, height / scale, color=RED, linewidth=4)
    marker = "v" if timeline.wanted is None else "X"
    axes.plot(middle, min(height, top) / scale, marker, color="0.1", markersize=5)
    if ceiling <= top:
        axes.axhline(ceiling / scale, color=RED, linestyle="--", linewidth=1)
    axes.set(title=_title(timeline, int(totals[at]), report), ylabel=unit, xlim=(0, sum(_WIDTHS.values())))
    axes.set_ylim(0, 1.06 * top / scale)
    axes.legend(
        loc="upper center", bbox_to_anchor=(0.47, -0.07), ncols=2, fontsize=8, handlelength=1, reverse=True
    )


def _draw_times(axes: Axes, report: RunReport) -> None:
    axes.set_axis_off()
    seconds = {label: time for label, time in report.times if label in _TIME_COLOURS}
    total = sum(seconds.values())
    if not total:
        return
    shares = {label: seconds[label] / total for label in _TIME_COLOURS if label in seconds}
    for (label, share), end in zip(shares.items(), accumulate(shares.values()), strict=True):
        axes.barh(0, share, left=end - share, color=_TIME_COLOURS[label], edgecolor="white")
        name = "data" if label == "waiting for data" else label
        if share > 0.02 * len(name):  # There is room for the name.
            middle = end - share / 2
            axes.text(middle, 0, f"{name}\n{share:.0%}", color="white", ha="center", va="center", size=8)
    each = total / max(1, report.steps - 2)  # The first two steps are not timed.
    time = f"{each:.1f} s" if each >= 1 else f"{each * 1000:.3g} ms"
    waiting = shares.get("waiting for data", 0)
    title = f"A step takes {time}, {waiting:.0%} of it waiting for data"
    axes.set(title=title, xlim=(0, 1), ylim=(-0.4, 0.4))


def _draw_comparison(axes: Axes, report: RunReport) -> None:
    names: dict[int, list[str]] = {}
    trials = [
        (each.checkpoint, each.peak, each.seconds) for each in report.comparison if each.peak and each.seconds
    ]
    most = max([1, *(peak for _, peak, _ in trials)])
    longest = max([1e-9, *(seconds for *_, seconds in trials)])
    unit, scale = unit_for(most)
    for name, peak, seconds in trials:
        axes.plot(seconds * 1000, peak / scale, "o", color=ORANGE)
        # Modes that come out alike stack their names.
        alike = names.setdefault(round(4 * peak / most), [])
        offset = (-6, -3 - 10 * len(alike))
        axes.annotate(name, (seconds * 1000, peak / scale), offset, textcoords="offset points", ha="right")
        alike.append(name)
    axes.set(title="Checkpoint modes", xlabel="time, ms", ylabel=f"peak, {unit}")
    axes.set(xlim=(0, 1150 * longest), ylim=(0, 1.2 * most / scale))


def _draw_phases(axes: Axes, timeline: Timeline) -> list[float]:
    """Give each phase a fixed width, as a short one may hold the peak. Return the edges of the moments."""
    counts = Counter(moment.phase for moment in timeline.moments)
    starts = dict(zip(_WIDTHS, accumulate([0.0, *_WIDTHS.values()]), strict=False))
    edges = [
        starts[name] + _WIDTHS[name] * index / count
        for name, count in counts.items()
        for index in range(count)
    ]
    last = timeline.moments[-1].phase
    axes.set_xticks([starts[name] + width / 2 for name, width in _WIDTHS.items()], list(_WIDTHS))
    axes.tick_params(axis="x", length=0)
    for start in list(starts.values())[1:]:
        axes.axvline(start, color="white", linewidth=1)
    return [*edges, starts[last] + _WIDTHS[last]]


def _title(timeline: Timeline, total: int, report: RunReport) -> str:
    place = in_words(timeline.phase, timeline.module)
    if len(place) > _LONGEST_PLACE:
        place = f"{place[:16]}...{place[19 - _LONGEST_PLACE :]}"
    if timeline.wanted is not None:
        return f"Step {timeline.step:,} ran out, wanting {format_size(timeline.wanted)} more\n{place}"
    on_host = ", with what was on the host" if includes_host(total, report) else ""
    return f"Step {timeline.step:,} peaks at {format_size(total)}{on_host}\n{place}"

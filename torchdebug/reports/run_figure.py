"""The picture of a run: memory and loss over the steps, the highest step by kind, and where the time goes."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from torchdebug._util.sizes import format_size, unit_for
from torchdebug.reports.figures import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, new_figure
from torchdebug.reports.run import RunReport
from torchdebug.reports.run_summary import exceeds_peak
from torchdebug.reports.step_figure import draw_comparison, draw_timeline, draw_times

_MOST_POINTS = 400
_MOST_MARKS = 30
_MOST_DOTS = 40
# A line that is higher than this many times the rest would flatten it.
_FAR = 4


def draw_run(report: RunReport) -> Figure:
    # A process's resident size dwarfs its tensors, so on the CPU it gets an axis of its own.
    is_cpu = report.device == "cpu"
    with new_figure(9.6, 5.2) as figure:
        grid = figure.add_gridspec(1, 2, width_ratios=(1.1, 1))
        left = figure.add_subfigure(grid[0])
        right = figure.add_subfigure(grid[1])
        has_loss = any(record.loss is not None for record in report.history)
        heights = 3, *[0.8] * is_cpu, *[1.4] * has_loss
        column = left.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
        _draw_memory(column[0], column[int(is_cpu)], report)
        if has_loss:
            _draw_loss(column[-1], report)
        _mark_events(column[-1] if has_loss else column[0], report)
        last = max([report.steps, 1, *(each.step for each in report.decisions)])
        column[-1].set(xlabel="step", xlim=(-0.03 * last, 1.03 * last))
        column[-1].xaxis.set_major_locator(MaxNLocator(6, integer=True))
        column[-1].xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        entries = {
            label: handle
            for each in column
            for handle, label in zip(*each.get_legend_handles_labels(), strict=True)
        }
        left.legend(
            entries.values(), entries.keys(), loc="outside lower center", ncols=4, columnspacing=1, fontsize=8
        )
        upper, lower = right.subplots(2, height_ratios=(1.6 if report.comparison else 12, 1))
        draw_timeline(upper, report)
        (draw_comparison if report.comparison else draw_times)(lower, report)
    return figure


def _draw_memory(tensors: Axes, reserve: Axes, report: RunReport) -> None:
    is_shared = tensors is reserve
    top = max(report.peak, report.reserved if is_shared else 0, 1)
    plain = report.plain_peak if exceeds_peak(report.plain_peak or 0, report) else None
    top = max(top, min(plain or 0, 2 * _FAR * top))
    ceiling = report.limit or report.capacity
    top = max(top, ceiling) if ceiling <= _FAR * top else top
    unit, scale = unit_for(top)
    reserve_unit, reserve_scale = (unit, scale) if is_shared else unit_for(report.reserved)
    _line(reserve, report, "reserved", reserve_scale, GREY, "reserved" if is_shared else "resident")
    _line(tensors, report, "peak", scale, ORANGE, "peak")
    _line(tensors, report, "allocated", scale, BLUE, "after the step")
    if not report.history:
        tensors.plot(1, report.peak / scale, ".", color=ORANGE, label="peak")
    if report.evaluations:
        shown = [
            max(group, key=lambda each: each.peak) for group in _grouped(report.evaluations, _MOST_MARKS)
        ]
        steps = [each.step for each in shown]
        peaks = [each.peak / scale for each in shown]
        tensors.plot(
            steps, peaks, "D", color=ORANGE, markersize=4, markerfacecolor="white", label="evaluation"
        )
    if is_shared or report.limit is not None:
        name = "capacity" if report.limit is None else "limit"
        _level(tensors, f"{name} {format_size(ceiling)}", ceiling / scale, top / scale, RED, "left")
    if plain is not None:
        _level(
            tensors,
            f"about {format_size(plain)} without torchdebug",
            plain / scale,
            top / scale,
            "0.3",
            "right",
        )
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
    points = [
        (record.step, size) for record in report.history if (size := getattr(record, field)) is not None
    ]
    if not points:
        return
    points = [max(group, key=lambda point: point[1]) for group in _grouped(points, _MOST_POINTS)]
    steps = [step for step, _ in points]
    sizes = [size / scale for _, size in points]
    marker = "." if len(points) <= _MOST_DOTS else ""
    axes.plot(steps, sizes, color=colour, label=label, linewidth=1.5, marker=marker)
    if report.history[-1].allocated is None and field != "reserved":  # The CPU was not being measured.
        axes.plot([steps[-1], report.steps], [sizes[-1]] * 2, color=colour, linewidth=1, linestyle=":")


def _draw_resets(axes: Axes, report: RunReport, scale: int) -> None:
    resets = [group[-1] for group in _grouped(report.reset_history, _MOST_MARKS)]
    if not resets:
        return
    steps = [reset.step for reset in resets]
    before, after = (
        [getattr(reset, when).reserved / scale for reset in resets] for when in ("before", "after")
    )
    axes.vlines(steps, after, before, color=GREEN, linewidth=1.2)
    style: dict[str, Any] = {
        "color": GREEN,
        "linestyle": "",
        "marker": "o",
        "markersize": 4.5,
        "clip_on": False,
    }
    axes.plot(steps, before, markerfacecolor="white", label="before reset", **style)
    axes.plot(steps, after, label="after reset", **style)


def _draw_loss(axes: Axes, report: RunReport) -> None:
    points = [(record.step, record.loss) for record in report.history if record.loss is not None]
    groups = _grouped([(step, loss) for step, loss in points if math.isfinite(loss)], _MOST_POINTS)
    losses = [sum(loss for _, loss in group) / len(group) for group in groups]
    axes.plot(
        [group[-1][0] for group in groups],
        losses,
        color="0.25",
        linewidth=1.2,
        marker="." * (len(groups) < 3),
    )
    axes.set(ylabel="loss", ymargin=0.3)
    axes.ticklabel_format(axis="y", useOffset=False, scilimits=(-3, 4))
    if not groups:
        axes.set_yticks([])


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


def _grouped(items: Sequence[Any], most: int) -> list[Sequence[Any]]:
    size = -(-len(items) // most) or 1
    return [items[start : start + size] for start in range(0, len(items), size)]

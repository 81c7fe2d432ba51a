"""The picture of a run: memory over steps, one step by phase, and the modes compared."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from torchdebug._sizes import format_size, unit_for
from torchdebug.reports.figures import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, new_figure
from torchdebug.reports.run import RunReport

_MOST_POINTS = 400
_MOST_MARKS = 30
_MOST_DOTS = 40
_LEGEND_COLUMNS = 7


def draw_run(report: RunReport) -> Figure:
    # A process's resident size dwarfs its tensors, so on the CPU it gets an axis of its own.
    is_cpu = report.device == "cpu"
    left = ["steps"] * 4 + ["reserved" if is_cpu else "steps"] * 2
    right = ["phases"] * 3 + ["compare" if report.comparison else "phases"] * 3
    layout = list(map(list, zip(left, right, strict=True)))
    with new_figure(9, 4.6 if report.comparison else 3.8 if is_cpu else 3.3) as figure:
        axes = figure.subplot_mosaic(layout, width_ratios=(2.8, 1))  # type: ignore[arg-type]
        _draw_steps(axes["steps"], axes.get("reserved", axes["steps"]), report)
        _draw_phases(axes["phases"], report)
        if report.comparison:
            _draw_comparison(axes["compare"], report)
        handles = {
            label: handle
            for each in axes.values()
            for handle, label in zip(*each.get_legend_handles_labels(), strict=True)
        }
        columns = len(handles) if len(handles) <= _LEGEND_COLUMNS else -(-len(handles) // 2)
        figure.legend(
            handles.values(), handles.keys(), loc="outside lower center", ncols=columns, columnspacing=1
        )
    return figure


def _draw_steps(tensors: Axes, reserve: Axes, report: RunReport) -> None:
    is_shared = tensors is reserve
    unit, scale = unit_for(max(report.peak, report.reserved if is_shared else 0, 1))
    reserve_unit, reserve_scale = (unit, scale) if is_shared else unit_for(report.reserved)
    _line(reserve, report, "reserved", reserve_scale, GREY, "reserved" if is_shared else "resident")
    _line(tensors, report, "peak", scale, ORANGE, "peak")
    _line(tensors, report, "allocated", scale, BLUE, "allocated")
    top = max(report.peak, report.reserved if is_shared else 0, 1)
    if report.limit is not None:
        is_near = report.limit <= 4 * top  # A distant limit would flatten the rest.
        label = f"limit {format_size(report.limit)}" + " (above)" * (not is_near)
        tensors.axhline(report.limit / scale, color=RED, linestyle="--", linewidth=1, label=label)
        top = max(top, report.limit) if is_near else top
    tensors.set_ylim(0, 1.15 * top / scale)
    for retried, marker, label in ((True, "v", "out of memory, retried"), (False, "X", "out of memory")):
        if steps := sorted({each.step for each in report.decisions if each.retried == retried}):
            heights = [1.07 * top / scale] * len(steps)
            tensors.plot(steps, heights, marker, color=PURPLE if retried else RED, label=label, linestyle="")
    _draw_resets(reserve, report, reserve_scale)
    tensors.set(title=f"Memory on {report.device}", ylabel=unit if is_shared else f"tensors, {unit}")
    last = max([report.steps, 1, *(each.step for each in report.decisions)])
    reserve.set(xlabel="step", xlim=(-0.03 * last, 1.03 * last))
    reserve.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    reserve.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    if not is_shared:
        tensors.sharex(reserve)
        tensors.tick_params(labelbottom=False)
        reserve.set_ylabel(f"process, {reserve_unit}")
        reserve.margins(y=0.3)
        reserve.ticklabel_format(axis="y", useOffset=False)


def _line(axes: Axes, report: RunReport, field: str, scale: int, colour: str, label: str) -> None:
    points = [
        (record.step, size) for record in report.history if (size := getattr(record, field)) is not None
    ]
    points = [max(group, key=lambda point: point[1]) for group in _grouped(points, _MOST_POINTS)]
    steps, sizes = [step for step, _ in points], [size / scale for _, size in points]
    axes.plot(
        steps,
        sizes,
        color=colour,
        label=label,
        linewidth=1.5,
        marker="." if len(points) <= _MOST_DOTS else "",
    )
    if (
        points and report.history[-1].allocated is None and field != "reserved"
    ):  # The CPU's meter was resting.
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


def _draw_phases(axes: Axes, report: RunReport) -> None:
    axes.set_title("The highest step" if report.phases else "No step has ended")
    unit, scale = unit_for(max([1, *(phase.peak or phase.allocated for phase in report.phases)]))
    for place, phase in enumerate(report.phases):
        height = max(phase.peak or 0, phase.allocated)
        axes.bar(place, height / scale, color=ORANGE, width=0.6)
        axes.bar(place, phase.allocated / scale, color=BLUE, width=0.6)
        axes.annotate(
            format_size(height),
            (place, height / scale),
            (0, 2),
            textcoords="offset points",
            ha="center",
            size=8,
        )
    axes.set_xticks(range(len(report.phases)), [phase.name for phase in report.phases])
    axes.set(ylabel=unit, ymargin=0.15)


def _draw_comparison(axes: Axes, report: RunReport) -> None:
    names: dict[int, list[str]] = {}
    trials = [
        (each.checkpoint, each.peak, each.seconds) for each in report.comparison if each.peak and each.seconds
    ]
    most, longest = (
        max([1, *(peak for _, peak, _ in trials)]),
        max([1e-9, *(seconds for *_, seconds in trials)]),
    )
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


def _grouped(items: Sequence[Any], most: int) -> list[Sequence[Any]]:
    size = -(-len(items) // most) or 1
    return [items[start : start + size] for start in range(0, len(items), size)]

"""The panels about one step: its memory by kind, its time by phase, and the checkpoint modes compared."""

from collections import Counter
from itertools import accumulate

import numpy as np
from matplotlib.axes import Axes

from torchdebug._util.sizes import format_size, unit_for
from torchdebug.reports.figures import BLUE, GREEN, ORANGE, PURPLE, RED
from torchdebug.reports.run import RunReport
from torchdebug.reports.run_summary import includes_host
from torchdebug.reports.timeline import KINDS, Timeline, in_words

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


def draw_timeline(axes: Axes, report: RunReport) -> None:
    if (timeline := report.timeline) is None or not timeline.moments:
        axes.set_title("No step has been measured")
        axes.set_axis_off()
        return
    sizes = np.array([moment.sizes for moment in timeline.moments])
    totals = sizes.sum(axis=1)
    ceiling = report.limit or report.capacity
    at = int(totals.argmax()) if timeline.wanted is None else len(totals) - 1
    height = int(totals[at]) + (timeline.wanted or 0)
    top = max(int(totals.max()), min(height, 2 * ceiling), 1)
    top = max(top, ceiling) if ceiling < 1.3 * top else top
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
    axes.plot(
        middle, min(height, top) / scale, "v" if timeline.wanted is None else "X", color="0.1", markersize=5
    )
    if ceiling <= top:
        axes.axhline(ceiling / scale, color=RED, linestyle="--", linewidth=1)
    axes.set(title=_title(timeline, int(totals[at]), report), ylabel=unit, xlim=(0, sum(_WIDTHS.values())))
    axes.set_ylim(0, 1.06 * top / scale)
    axes.legend(
        loc="upper center", bbox_to_anchor=(0.47, -0.07), ncols=2, fontsize=8, handlelength=1, reverse=True
    )


def draw_times(axes: Axes, report: RunReport) -> None:
    axes.set_axis_off()
    seconds = {label: time for label, time in report.times if label in _TIME_COLOURS}
    if not (total := sum(seconds.values())):
        return
    shares = {label: seconds[label] / total for label in _TIME_COLOURS if label in seconds}
    for (label, share), end in zip(shares.items(), accumulate(shares.values()), strict=True):
        axes.barh(0, share, left=end - share, color=_TIME_COLOURS[label], edgecolor="white")
        name = "data" if label == "waiting for data" else label
        if share > 0.02 * len(name):
            axes.text(
                end - share / 2, 0, f"{name}\n{share:.0%}", color="white", ha="center", va="center", size=8
            )
    each = total / max(1, report.steps - 2)
    time = f"{each:.1f} s" if each >= 1 else f"{each * 1000:.3g} ms"
    waiting = shares.get("waiting for data", 0)
    axes.set(
        title=f"A step takes {time}, {waiting:.0%} of it waiting for data", xlim=(0, 1), ylim=(-0.4, 0.4)
    )


def draw_comparison(axes: Axes, report: RunReport) -> None:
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
    place = place if len(place) <= _LONGEST_PLACE else f"{place[:16]}...{place[19 - _LONGEST_PLACE :]}"
    if timeline.wanted is not None:
        return f"Step {timeline.step:,} ran out, wanting {format_size(timeline.wanted)} more\n{place}"
    on_host = ", with what was on the host" * includes_host(total, report)
    return f"Step {timeline.step:,} peaks at {format_size(total)}{on_host}\n{place}"

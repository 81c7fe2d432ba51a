"""A cache reset as a picture: for each device, a bar before and a bar after."""

from matplotlib.axes import Axes

from torchdebug._util.sizes import format_size, unit_for
from torchdebug.reports.figures import BLUE, ORANGE, new_figure, to_png
from torchdebug.reports.memory import DeviceReset, ResetReport


def draw_reset(report: ResetReport) -> bytes:
    with new_figure(7, 1.45 * len(report.devices)) as figure:
        column = figure.subplots(len(report.devices), squeeze=False)[:, 0]
        for axes, reset in zip(column, report.devices, strict=True):
            _draw_device(axes, reset)
    return to_png(figure)


def _draw_device(axes: Axes, reset: DeviceReset) -> None:
    readings = (reset.before, reset.after)
    totals = [max(reading.reserved, reading.allocated) for reading in readings]
    unit, factor = unit_for(max(totals))
    rest = "rest of the process" if reset.device == "cpu" else "cache"
    rows = ("before", "after")
    bars = axes.barh(rows, [total / factor for total in totals], color=ORANGE, label=rest)
    axes.barh(rows, [reading.allocated / factor for reading in readings], color=BLUE, label="allocated")
    axes.bar_label(bars, [format_size(total) for total in totals], padding=4)
    axes.set_title(f"{reset.device}: {format_size(reset.freed)} freed")
    axes.set(xlabel=unit, xlim=(0, 1.15 * max(*totals, 1) / factor))
    axes.invert_yaxis()
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.95), ncols=2, reverse=True)

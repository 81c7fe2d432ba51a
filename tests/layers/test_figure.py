"""The heat maps, drawn from hand-made rows."""

import math
from dataclasses import replace

from torchdebug.reports.figures import to_png
from torchdebug.reports.finding import Finding
from torchdebug.reports.memory import Reading
from torchdebug.reports.run import ResetRecord, RunReport, StepRecord


def report_with(norms):
    figures = {"std": 1.0, "dead": None, "update_ratio": 1e-3}
    rows = [
        {"step": step, "name": f"blocks.{index}", "grad_norm": norm, **figures}
        for step in (1, 2)
        for index, norm in enumerate(norms)
    ]
    history = tuple(StepRecord(step, 1, 0.1, 5, 9, 7, loss=1.0, grad_norm=1.0) for step in (1, 2))
    resets = (ResetRecord(2, Reading(5, 9, 7), Reading(5, 6, 7)),)
    sizes = {"capacity": 99, "peak": 7, "reserved": 9, "spared": 0, "resets": 1, "freed": 3}
    report = RunReport(
        "finished", "cuda:0", limit=None, checkpoint="all", steps=2, epochs=1, seconds=1, **sizes
    )
    return replace(report, history=history, reset_history=resets, layers=tuple(rows))


def panels(figure):
    """The axes by their titles, from the top down."""
    to_png(figure)
    ordered = sorted(figure.axes, key=lambda axes: -round(axes.get_window_extent().y1, -2))
    return {axes.get_title("left"): axes for axes in ordered if axes.get_title("left")}


def test_one_sick_layer_among_300_stays_visible():
    norms = [1.0] * 300
    norms[151] = 1e-12
    gradients = panels(report_with(norms).figure())["Gradient norm"]
    cells = gradients.images[0].get_array()
    assert cells.shape == (50, 2) and (cells[:, 0] < 1e-11).nonzero()[0].tolist() == [25]
    assert len(gradients.get_yticklabels()) <= 13


def test_a_finding_puts_the_loss_and_the_layers_first_and_keeps_the_resets():
    report = report_with([0.0, math.nan, math.inf, None])
    assert next(iter(panels(report.figure()))) == "Memory on cuda:0"
    found = panels(replace(report, findings=(Finding("diverging_loss", 2, "Up."),)).figure())
    assert (
        list(found)[0::2] == ["Loss", "Gradient norm", "Output's std"]
        and list(found)[-1] == "Memory on cuda:0"
    )
    assert "after reset" in [line.get_label() for line in found["Memory on cuda:0"].lines]


def test_long_names_keep_the_number_of_their_block():
    report = report_with([1.0, 1.0])
    rows = [
        row | {"name": f"base_model.model.{row['name']}.attention.lora_A.default"} for row in report.layers
    ]
    gradients = panels(replace(report, layers=tuple(rows)).figure())["Gradient norm"]
    assert [label.get_text() for label in gradients.get_yticklabels()] == ["0", "1"]

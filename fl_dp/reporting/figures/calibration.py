"""Predictions beside what happened: calibration curves, and risks over time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fl_dp.evaluation.risks import SLOPE
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.validation import CurvePoint, curve_in
from fl_dp.reporting.content import Chart
from fl_dp.reporting.figures.panels import (
    COLOURS,
    MARKERS,
    add_legend,
    add_subplots,
    label_axes,
    new_figure,
)
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import comparable, dataset_title, varying
from fl_dp.reporting.runs.predictions import read_predictions
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.text import joined, numbered
from fl_dp.tracking.formats import has_own_predictions

_MOST_SETTINGS = 6
_MOST_SEEDS = 5
_MOST_BINS = 10
_ROWS_IN_A_BIN = 50
_THIRDS = "lowest third", "middle third", "highest third"
_CURVE = (
    "Calibration. The held-out rows are sorted by their prediction into equal bins, and each mark "
    "is a bin's mean prediction and its mean outcome. Right predictions lie on the dashed line."
)
_NOISY_CURVE = (
    "Calibration on real sites, from noisy counts of the held-out rows. Each mark is a bin's mean "
    "prediction and its share of events, with a 95% interval that covers the noise and the chance "
    "in the rows. Right predictions lie on the dashed line."
)
_OVER_TIME = (
    "Risk over time, for the held-out rows in thirds by their predicted risk. Dashed lines are the "
    "mean predictions, and steps are the Kaplan–Meier estimates, or Aalen and Johansen's where "
    "events compete. The first seed is drawn."
)


def calibration_charts(study: Study) -> Iterator[Chart]:
    """Make a calibration curve for each set of comparable cells, and their risks over time."""
    for number, cells in enumerate(comparable(study.cells), 1):
        if curve := curve_in(cells[0].runs[0].metrics):  # a study on real sites is a set by itself
            draw = partial(_draw_noisy_curve, curve, dataset_title(cells))
            yield Chart(numbered("calibration", number), _NOISY_CURVE, draw)
        drawable = [
            cell
            for cell in cells
            if cell.rows and SLOPE.name in cell.metrics and has_own_predictions(cell.runs[0])
        ]
        shown = sorted(drawable, key=lambda cell: bool(cell.baseline))[:_MOST_SETTINGS]
        if not shown:
            continue
        labels = _labels(shown, study.axes)
        title = dataset_title(shown)
        note = ""
        if len(shown) < len(drawable):
            note = f" {len(shown)} of {len(drawable):,} settings are drawn."
        draw = partial(_draw_calibration, labels, title)
        yield Chart(numbered("calibration", number), _CURVE + note, draw)
        if shown[0].task.last_horizon:
            draw = partial(_draw_over_time, labels, title)
            yield Chart(numbered("survival", number), _OVER_TIME + note, draw)


def _labels(cells: list[Cell], axes: list[str]) -> dict[Cell, str]:
    """Label each cell by its settings. A baseline without DP needs only its name, if unique."""
    keys = varying(cells, axes)
    labels = {cell: joined(cell.baseline, cell.title(keys)) for cell in cells}
    without_dp = [cell for cell in cells if cell.baseline and not cell.private]
    names = [cell.baseline for cell in without_dp]
    return labels | {cell: cell.baseline for cell in without_dp if names.count(cell.baseline) == 1}


def _bins(rows: PredictedRows, count: int) -> list[PredictedRows]:
    """Cut the rows into equal parts, in the order of their scores."""
    order = np.argsort(rows.scores, kind="stable")
    return [rows.subset(indices) for indices in np.array_split(order, count)]


def _draw_calibration(labels: dict[Cell, str], title: str) -> Figure:
    """Draw each cell's observed outcomes against its predictions, as the mean over some seeds."""
    figure, (subfigure,) = new_figure([(1, list(labels.values()))], title)
    (axes,) = add_subplots(subfigure, 1)
    handles = {}
    for colour, (cell, name) in enumerate(labels.items()):
        assert cell.rows
        count = int(np.clip(cell.rows.held_out // _ROWS_IN_A_BIN, 3, _MOST_BINS))
        points = [
            [(rows.expected(rows.scores), rows.observed) for rows in _bins(model, count)]
            for model in read_predictions(cell.store, cell.runs[:_MOST_SEEDS]) or ()
            if len(model) >= count
        ]
        if points:
            look: Any = {"color": COLOURS[colour], "marker": MARKERS[colour], "markersize": 3.5}
            handles[name] = axes.plot(*np.mean(points, axis=0).T, linewidth=1.1, **look)[0]
    _add_diagonal(axes)
    first = next(iter(labels))
    outcome = "risk" if first.task.predicts_risks else str(first["dataset.target"])
    if horizon := first.task.last_horizon:
        outcome += f" by {horizon:g}"
    label_axes(axes, f"predicted {outcome}", f"observed {outcome}")
    add_legend(subfigure, handles)
    return figure


def _draw_noisy_curve(curve: list[CurvePoint], title: str) -> Figure:
    """Draw the curve that a run on real sites logged, with each point's interval."""
    figure, (subfigure,) = new_figure([(1, [])], title)
    (axes,) = add_subplots(subfigure, 1)
    predicted, observed, low, high = np.transpose(curve)
    look: Any = {"color": COLOURS[0], "linewidth": 1.1}
    axes.plot(predicted, observed, marker=MARKERS[0], markersize=3.5, **look)
    axes.vlines(predicted, low, high, **look)
    _add_diagonal(axes)
    label_axes(axes, "predicted risk", "observed risk")
    return figure


def _add_diagonal(axes: Axes) -> None:
    """Give both axes one range, and draw the line on which right predictions lie."""
    ends = *axes.get_xlim(), *axes.get_ylim()
    low, high = min(ends), max(ends)
    axes.plot([low, high], [low, high], "--", color="0.35", linewidth=0.8, zorder=1)
    axes.set(xlim=(low, high), ylim=(low, high))


def _draw_over_time(labels: dict[Cell, str], title: str) -> Figure:
    """Draw a panel for each cell, with the predicted and the observed risks over time."""
    figure, (subfigure,) = new_figure([(len(labels), _THIRDS)], title)
    subplots = add_subplots(subfigure, len(labels), share_x=True, share_y=True)
    for axes, (cell, name) in zip(subplots, labels.items(), strict=True):
        for model in read_predictions(cell.store, cell.runs[:1]) or ():
            thirds = _bins(model, min(len(_THIRDS), len(model)))
            for colour, rows in zip(COLOURS, thirds, strict=False):
                predicted = {time: rows.expected(r) for time, r in rows.risks_by_time.items()}
                times = np.linspace(0, max(predicted), 400)
                observed = rows.observed_by(times.astype(np.float32))
                axes.step(times, observed, where="post", color=colour, linewidth=0.9)
                line = [0, *predicted], [0, *predicted.values()]
                axes.plot(*line, "--", color=colour, linewidth=1.1)
        label_axes(axes, f"time ({cell['dataset.target']})", "risk of the event", name)
    handles = {third: Line2D([], [], color=COLOURS[index]) for index, third in enumerate(_THIRDS)}
    add_legend(subfigure, handles)
    return figure
